# @package _global_
# On digits, or add DATA=fashion_mnist or DATA=image_folder with DATA.ROOT=FOLDER.
defaults:
  - override /MODEL: pooled_convnet
  - override /LOSS: deepclusterv2_loss
  - override /OPTIMIZER: adamw
  - override /OPTIMIZER/lr_schedule: cosine

LOG_FREQUENCY: 100
TEST_EVERY_NUM_EPOCH: 100
HOOKS:
  knn:
    max_samples: 20000
OPTIMIZER:
  num_epochs: 5
  lr: 4e-3
  lr_schedule:
    warmup_steps: 20
DATA:
  TRAIN:
    BATCHSIZE_PER_REPLICA: 128
    VIEWS:
      area: [0.7, 1.0]
      jitter: 0.6
LOSS:
  deepclusterv2_loss:
    num_clusters: [300, 300]
