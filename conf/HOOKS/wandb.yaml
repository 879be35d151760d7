wandb:
  project: null
  entity: null
  run_name: null
  group: null
  tags: []
  mode: null
