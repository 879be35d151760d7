NET:
  name: pooled_convnet
  channels: [32, 64, 64, 128]
  strides: [2, 2, 1, 2]
