name: wsd
warmup_steps: 0
decay_fraction: 0.2
end_factor: 0.0
