# @package _global_
# A small MLP learns the digits from a convnet, with mixup. From the checkout:
#   hookreg train MODEL=convnet CHECKPOINT.DIR=teacher
#   hookreg export teacher --out teacher.pt
#   hookreg train experiment=distillation --config-dir examples/distillation
IMPORTS: [examples/distillation/mixup.py, examples/distillation/distillation.py]
MODEL:
  NET:
    hidden: [32]
HOOKS:
  mixup: {classes: 10}
  distillation:
    teacher:
      _target_: hookreg.components.networks.convnet
      input_shape: [1, 8, 8]
      num_classes: 10
    weights: teacher.pt
