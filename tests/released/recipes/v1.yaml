format_version: 1
task: lm
preset: tiny
data:
  tokenizer: char
  context_length: 16
  holdout: 0.01
model:
  basis: fourier
  hidden_size: 16
training:
  max_steps: 2
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 16
  learning_rate: 0.003
  warmup_steps: 0.05
  lr_scheduler_type: warmup_stable_decay
  adam_beta2: 0.95
  weight_decay: 0.1
  logging_steps: 0.01
  eval_strategy: steps
  eval_steps: 0.1
  save_steps: 0.1
  save_total_limit: 2
data_fingerprint: 1c55ef6ffca5938828894c86ae78a392-14a07ce834f7617d4fbcc9420a819489
