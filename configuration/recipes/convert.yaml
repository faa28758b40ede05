# The defaults of the distillation in `tattention convert`.
format_version: 3
task: convert
training:
  default_steps: 200  # or fewer for a small text
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
  learning_rate: 3e-4
  warmup_steps: 0.05
  lr_scheduler_type: linear
  adam_beta2: 0.95
  logging_steps: 0.02
  eval_strategy: steps
  eval_steps: 0.25
  save_steps: 0.25
  save_total_limit: 1
  keep_best: false
  torch_compile: false
