# @package _global_
# hookreg train experiment=multilabel DATA.ROOT=FILE.csv DATA.TRAIN.DATASET.target=[A,B,C]
defaults:
  - override /DATA: csv
  - override /LOSS: bce
  - override /OPTIMIZER: adamw
  - override /OPTIMIZER/lr_schedule: cosine

DATA:
  TRAIN:
    DATASET:
      kind: multilabel
OPTIMIZER:
  num_epochs: 30
CHECKPOINT:
  BEST_METRIC: loss
METERS:
  top1: null
  f1: {_target_: torchmetrics.F1Score, task: multilabel, average: macro}
  auroc: {_target_: torchmetrics.AUROC, task: multilabel, splits: [val, test]}
