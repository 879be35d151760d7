# @package _global_
# hookreg train experiment=regression DATA.ROOT=FILE.csv DATA.TRAIN.DATASET.target=COLUMN
defaults:
  - override /DATA: csv
  - override /LOSS: mse
  - override /OPTIMIZER: adamw
  - override /OPTIMIZER/lr_schedule: cosine

DATA:
  TRAIN:
    DATASET:
      kind: regression
OPTIMIZER:
  num_epochs: 30
CHECKPOINT:
  BEST_METRIC: rmse
METERS:
  top1: null
  mae: {_target_: torchmetrics.MeanAbsoluteError}
  rmse: {_target_: torchmetrics.MeanSquaredError, squared: false}
  r2: {_target_: torchmetrics.R2Score}
