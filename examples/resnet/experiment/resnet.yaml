# @package _global_
# Fine-tune timm's ResNet-18 on DATA.ROOT/train/<class>/ and test it on DATA.ROOT/val/<class>/:
#   hookreg train --config-dir examples/resnet experiment=resnet DATA.ROOT=DIR MODEL.NET.num_classes=N
defaults:
  - override /MODEL: custom
  - override /DATA: image_folder
  - override /OPTIMIZER: adamw
  - override /OPTIMIZER/lr_schedule: cosine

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
  TEST:
    DATASET:
      transform:
        - _target_: torchvision.transforms.Resize
          size: ${USER.size}
        - _target_: torchvision.transforms.CenterCrop
          size: ${USER.size}
        - _target_: torchvision.transforms.ToTensor
        - ${USER.normalize}
OPTIMIZER:
  num_epochs: 5
