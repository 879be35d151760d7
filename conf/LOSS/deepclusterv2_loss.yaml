# @package _global_
HOOKS:
  knn: {k: 20, temperature: 0.07, layer: trunk, max_samples: 50000}
LOSS:
  name: deepclusterv2_loss
  deepclusterv2_loss:
    num_clusters: [3000, 3000, 3000]
    temperature: 0.1
    kmeans_iters: 10
    memory_params:
      crops_for_mb: [0]
      embedding_dim: 128
