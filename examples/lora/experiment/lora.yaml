# @package _global_
# LoRA on DistilGPT2. DATA.ROOT has train.jsonl, val.jsonl and other_domain.jsonl. In this folder:
#   hookreg train --config-dir . experiment=lora DATA.ROOT=DIR
defaults:
  - override /MODEL: custom
  - override /DATA: custom
  - override /OPTIMIZER: adamw
  - override /OPTIMIZER/lr_schedule: linear

IMPORTS: [instructions.py]
TASK: causal_lm
USER:
  base: distilbert/distilgpt2
MODEL:
  NET:
    _target_: peft.get_peft_model
    model:
      _target_: transformers.AutoModelForCausalLM.from_pretrained
      pretrained_model_name_or_path: ${USER.base}
      use_cache: false
    peft_config:
      _target_: peft.LoraConfig
      task_type: CAUSAL_LM
      r: 8
      lora_alpha: 16
      fan_in_fan_out: true # GPT-2 keeps its matrices transposed
  GRAD_CLIP:
    USE_GRAD_CLIP: true
DATA:
  TRAIN:
    DATASET:
      name: instructions
      tokenizer: ${USER.base}
    BATCHSIZE_PER_REPLICA: 4
    COLLATE_FUNCTION: pad
    SAMPLER: length_buckets
  VAL:
    DATASET: ${DATA.TRAIN.DATASET}
  EXTRA:
    other_domain:
      DATASET:
        name: instructions
        tokenizer: ${USER.base}
        split: other_domain
OPTIMIZER:
  lr: 1e-3
  num_epochs: 3
  accumulate_steps: 2
CHECKPOINT:
  BEST_METRIC: perplexity
  TRAINABLE_ONLY: true
