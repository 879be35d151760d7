# @package _global_
# Faster R-CNN, judged by mean average precision. DATA.ROOT has train.json, train/, val.json and
# val/. N counts the background too. It needs torchmetrics and faster-coco-eval. In this folder:
#   hookreg train --config-dir . experiment=detection DATA.ROOT=DIR MODEL.NET.num_classes=N
defaults:
  - override /MODEL: custom
  - override /DATA: custom
  - override /OPTIMIZER/lr_schedule: cosine

IMPORTS: [coco_folder.py]
TASK: detection
MODEL:
  NET:
    _target_: torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    weights_backbone: DEFAULT
    num_classes: ???
DATA:
  TRAIN:
    DATASET:
      name: coco_folder
    BATCHSIZE_PER_REPLICA: 4
  VAL:
    DATASET:
      name: coco_folder
METERS:
  box:
    _target_: torchmetrics.detection.MeanAveragePrecision
    backend: faster_coco_eval
OPTIMIZER:
  num_epochs: 12
  lr_schedule:
    warmup_steps: 100
CHECKPOINT:
  BEST_METRIC: box.map
