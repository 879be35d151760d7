# @package _global_
MODEL:
  FSDP_CONFIG:
    FORCE_SYNC_CUDA: true
