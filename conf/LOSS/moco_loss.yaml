# @package _global_
HOOKS:
  knn: {k: 20, temperature: 0.07, layer: trunk, max_samples: 50000}
LOSS:
  name: moco_loss
  moco_loss:
    embedding_dim: 128
    queue_size: 65536
    momentum: 0.999
    temperature: 0.2
