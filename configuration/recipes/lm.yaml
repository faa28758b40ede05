# The defaults of `tattention train lm`.
format_version: 3
task: lm
base: lm-adamw
preset: quick
model:  # for every preset
  gate_and_path: true
  ngram_length: 3
  sliding_window: auto  # as long as the windows that it trains on
  match_reach: 32768
training:
  per_device_train_batch_size: 12
  optim: shampoo
  learning_rate: 4e-3
  adam_beta1: 0.95
  adam_beta2: 0.99
  weight_decay: 0.05
  max_grad_norm: 0
