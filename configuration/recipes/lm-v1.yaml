# The defaults under an lm recipe of format version 1, for fine-tuning, and with one of Trainer's own optimizers.
format_version: 1
task: lm
preset: tiny
training:
  max_steps: 2000  # fewer for a small text, unless the user names a number
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 16
  learning_rate: 3e-3
  warmup_steps: 0.05
  lr_scheduler_type: warmup_stable_decay  # linear decay over the last half, unless lr_scheduler_kwargs says otherwise
  adam_beta2: 0.95
  weight_decay: 0.1
  logging_steps: 0.01
  eval_strategy: steps
  eval_steps: 0.1
  save_steps: 0.1
  save_total_limit: 2
