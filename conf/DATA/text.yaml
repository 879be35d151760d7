# @package _global_
# DATA.ROOT is a file: UTF-8 text, or token ids as .bin or .npy.
TASK: causal_lm
DATA:
  TRAIN:
    DATASET:
      name: text
      length: 128
      tokenizer: null # bytes. Or a name on the Hugging Face hub, a folder, or a _target_
      dtype: uint16 # of a .bin file
      vocab_size: null
  VAL:
    FRACTION: 0.1
