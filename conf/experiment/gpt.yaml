# @package _global_
# A small language model: hookreg train experiment=gpt DATA.ROOT=book.txt
defaults:
  - override /MODEL: gpt
  - override /DATA: text
  - override /OPTIMIZER: muon
  - override /OPTIMIZER/lr_schedule: wsd

TEST_EVERY_NUM_ITERS: 250
DATA:
  VAL:
    DATA_LIMIT: 2048
OPTIMIZER:
  num_epochs: 5
  regularize_bn: false
  lr_schedule:
    warmup_steps: 20
