# The default model without its memory: it attends to its whole input, and finds no matches.
format_version: 3
task: lm
base: lm-adamw
preset: quick
model:  # for every preset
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
