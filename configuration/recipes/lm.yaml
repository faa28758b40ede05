# What the defaults of `tattention train lm` change in lm-v1. Every other lm recipe lists only what it changes.
format_version: 2
task: lm
preset: quick
model:
  gate_and_path: true
  ngram_length: 3
training:
  per_device_train_batch_size: 12
  optim: shampoo
  learning_rate: 4e-3
  adam_beta1: 0.95
  adam_beta2: 0.99
  weight_decay: 0.05
  max_grad_norm: 0
