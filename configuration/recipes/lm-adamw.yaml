# A language model under AdamW. It lies under fine-tuning, Llama in `compare`, and any optimizer of Trainer's own.
format_version: 3
task: lm
base: lm-adamw  # itself, since it is complete
preset: tiny
training:
  default_steps: 2000  # or fewer for a small text; max_steps, num_train_epochs and max_time replace it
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
  keep_best: true
