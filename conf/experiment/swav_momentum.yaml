# @package _global_
# On digits, or add DATA=fashion_mnist or DATA=image_folder with DATA.ROOT=FOLDER.
defaults:
  - override /MODEL: pooled_convnet
  - override /LOSS: swav_momentum_loss
  - override /OPTIMIZER: adamw
  - override /OPTIMIZER/lr_schedule: cosine

LOG_FREQUENCY: 100
TEST_EVERY_NUM_EPOCH: 100
OPTIMIZER:
  num_epochs: 6
  lr: 3e-3
  lr_schedule:
    warmup_steps: 20
DATA:
  TRAIN:
    BATCHSIZE_PER_REPLICA: 128
    VIEWS:
      small_count: 2
MODEL:
  TEMP_FROZEN_PARAMS_ITER_MAP: [["head.prototypes.*", 20]]
LOSS:
  swav_momentum_loss:
    num_prototypes: [100]
    queue:
      queue_length: 512
      start_iter: 500
