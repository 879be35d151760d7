mlflow:
  tracking_uri: null
  experiment: null
  run_name: null
  wait_seconds: 30
