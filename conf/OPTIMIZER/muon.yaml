name: muon
lr: 3e-3
weight_decay: 0.01
momentum: 0.95
nesterov: true
adjust_lr_fn: match_rms_adamw
adamw_lr: null # lr
betas: [0.9, 0.95]
