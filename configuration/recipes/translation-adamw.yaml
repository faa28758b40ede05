# A larger model with dropout, under AdamW. It lies under fine-tuning, and any optimizer of Trainer's own.
format_version: 3
task: translation
base: translation-adamw  # itself, since it is complete
preset: wiener-tiny
training:
  default_steps: 3000  # or fewer for few pairs
  per_device_train_batch_size: 64
  per_device_eval_batch_size: 64
  train_sampling_strategy: sequential  # the pairs come shuffled, in batches of one length
  # label_smoothing_factor is left open: it is 0.1, or 0 for a T5 and for a model that needs its labels.
  learning_rate: 3e-3
  warmup_steps: 0.1
  lr_scheduler_type: warmup_stable_decay
  adam_beta2: 0.98
  weight_decay: 0.1
  logging_steps: 0.01
  eval_strategy: steps
  eval_steps: 0.1
  save_steps: 0.1
  save_total_limit: 2
