# @package _global_
# Fine-tune a timm model on DATA.ROOT/train/<class>/. A tenth is held out to choose the best
# weights, which are then tested on DATA.ROOT/test/<class>/:
#   hookreg train --config-dir examples/finetune experiment=finetune DATA.ROOT=DIR MODEL.NET.num_classes=N
defaults:
  - override /MODEL: custom
  - override /DATA: image_folder
  - override /OPTIMIZER: custom
  - override /OPTIMIZER/lr_schedule: cosine
  - override /HOOKS: [early_stopping]

USER:
  size: 224
  normalize:
    _target_: torchvision.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
MODEL:
  NET:
    _target_: timm.create_model
    model_name: resnet18.a1_in1k
    pretrained: true
    num_classes: ???
DATA:
  TRAIN:
    DATASET:
      transform:
        - _target_: torchvision.transforms.RandomResizedCrop
          size: ${USER.size}
        - _target_: torchvision.transforms.RandomHorizontalFlip
        - _target_: torchvision.transforms.ToTensor
        - ${USER.normalize}
    SAMPLER: class_balanced
    BATCH_TRANSFORM:
      _target_: torchvision.transforms.v2.MixUp
      alpha: 0.2
      num_classes: ${MODEL.NET.num_classes}
  VAL:
    FRACTION: 0.1
  TEST:
    DATASET:
      transform: # the held-out images get it too
        - _target_: torchvision.transforms.Resize
          size: ${USER.size}
        - _target_: torchvision.transforms.CenterCrop
          size: ${USER.size}
        - _target_: torchvision.transforms.ToTensor
        - ${USER.normalize}
OPTIMIZER:
  _target_: timm.optim.create_optimizer_v2
  pass_model: true
  opt: adamw
  lr: 1e-3
  weight_decay: 0.05
  layer_decay: 0.75
  num_epochs: 20
  param_groups:
    stem: {match: [conv1.*, bn1.*], frozen: true}
HOOKS:
  early_stopping:
    metric: top1
CHECKPOINT:
  BEST_METRIC: top1
