# The primary config. docs/configuration.md has every key.
defaults:
  - hookreg_defaults # the keys of the loop and of the built-in hooks, from their schema
  - MODEL: mlp
  - DATA: digits
  - LOSS: cross_entropy
  - OPTIMIZER: sgd
  - OPTIMIZER/lr_schedule: null
  - AMP: fp32
  - DDP: default
  - FSDP: none
  - HOOKS: []
  - _self_
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# hookreg keeps the run folder and its logs itself.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${hookreg.folder:${CHECKPOINT.DIR},outputs/sweep_${now:%Y-%m-%d_%H-%M-%S}}
  help:
    app_name: hookreg
    template: |
      usage: hookreg train [GROUP=option] [SECTION.key=value] [+SECTION.new_key=value] [FLAGS]

      == Groups ==
      $APP_CONFIG_GROUPS
      HOOKS takes several options at once: HOOKS=[first,second]

      == Registered by name ==
      ${hookreg.registered:${IMPORTS}}

      == Flags ==
      --config-dir DIR    Look for groups and configs in DIR too
      --config-name NAME  Use a primary config of your own
      --cfg job           Print the config and stop
      --multirun          Sweep, as in OPTIMIZER.lr=0.1,0.01
      --hydra-help        Hydra's other flags

      == Config ==
      $CONFIG
