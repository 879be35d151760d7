# @package _global_
# A GAN that draws digits: hookreg train experiment=gan
defaults:
  - override /MODEL: gan
  - override /LOSS: custom
  - override /OPTIMIZER: adamw

TASK: gan
METERS:
  top1: null
TEST_EVERY_NUM_EPOCH: 10
CHECKPOINT:
  CHECKPOINT_FREQUENCY: 10
OPTIMIZER:
  num_epochs: 100
  lr: 1e-3
  betas: [0.5, 0.999]
  weight_decay: 0
  alternate:
    critic: {match: ["critic.*"]}
    generator: {match: ["generator.*"], every: 1}
