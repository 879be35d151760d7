# @package _global_
HOOKS:
  knn: {k: 20, temperature: 0.07, layer: trunk, max_samples: 50000}
LOSS:
  name: swav_loss
  swav_loss:
    embedding_dim: 128
    num_prototypes: [3000]
    normalize_last_layer: true
    temperature: 0.1
    epsilon: 0.05
    num_iters: 3
    crops_for_assign: [0, 1]
    use_double_precision: false
    temp_hard_assignment_iters: 0
    queue:
      queue_length: 0
      start_iter: 0
