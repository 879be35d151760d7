# @package _global_
# On digits, or add DATA=fashion_mnist or DATA=image_folder with DATA.ROOT=FOLDER.
defaults:
  - override /MODEL: pooled_convnet
  - override /LOSS: swav_momentum_loss
  - override /OPTIMIZER: adamw
  - override /OPTIMIZER/lr_schedule: cosine

LOG_FREQUENCY: 100
TEST_EVERY_NUM_EPOCH: 100
HOOKS:
  knn:
    max_samples: 20000
OPTIMIZER:
  num_epochs: 4
  lr: 4e-3
  lr_schedule:
    warmup_steps: 20
DATA:
  TRAIN:
    BATCHSIZE_PER_REPLICA: 128
    VIEWS:
      area: [0.7, 1.0]
      jitter: 0.6
MODEL:
  TEMP_FROZEN_PARAMS_ITER_MAP: [["head.prototypes.*", 20]]
LOSS:
  swav_momentum_loss:
    num_prototypes: [100]
    momentum: 0.9
    # Early on, the trained network's running statistics do not fit the one that trails it.
    momentum_eval_mode_iter_start: 1000
    queue:
      queue_length: 512
      start_iter: 500
