NET:
  name: gan
  noise: 32
  width: 128
