# The defaults of the distillation in `tattention convert`.
format_version: 1
task: lm  # the options are those of a language model's run
training:
  max_steps: 200  # fewer for a small text, unless the user names a number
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
  torch_compile: false
