# The detectors of faults that raise no error.
duplicates:
  enabled: true
input_scale:
  enabled: true
label_order:
  enabled: true
dead_schedule:
  enabled: true
frozen_norms:
  enabled: true
kept_graphs:
  enabled: true
loss_wiring:
  enabled: true
no_update:
  enabled: true
not_learning:
  enabled: true
rounded_updates:
  enabled: true
unregistered_params:
  enabled: true
zero_gradients:
  enabled: true
