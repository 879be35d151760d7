# @package _global_
# DATA.ROOT is a CSV file, whose first row names the columns.
DATA:
  TRAIN:
    DATASET:
      name: csv
      target: null # the column to predict, or a list of them
      kind: classification # or regression, or multilabel
      features: null # the columns to learn from. By default, all the others
      ignore: []
      categories: [] # columns that are read as text, even if they hold numbers
      decimal: null # point or comma. By default, what the file's numbers show
      encoding: utf-8-sig
  VAL:
    FRACTION: 0.2
METERS:
  top1:
    name: accuracy
    topk: 1
