knn:
  k: 20
  temperature: 0.07
  layer: trunk
  max_samples: 50000
