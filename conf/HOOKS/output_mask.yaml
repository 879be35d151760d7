# @package _global_
METERS:
  model_output_mask: true
