# The defaults of `tattention train translation`.
format_version: 3
task: translation
base: translation-adamw
preset: wiener-quick
training:
  default_steps: 5000
  per_device_train_batch_size: 32
  label_smoothing_factor: 0
  optim: shampoo
  learning_rate: 5e-3
  warmup_steps: 0.05
  lr_scheduler_type: linear
  max_grad_norm: 0
