# The defaults of `tattention train classifier`. Of `training`, the ridge method uses only the seed.
format_version: 3
task: classifier
data:
  method: ridge
training:
  default_steps: 2000  # or fewer for few examples
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 64
  learning_rate: 3e-3
  warmup_steps: 0.05
  lr_scheduler_type: warmup_stable_decay
  weight_decay: 0.1
  logging_steps: 0.01
  eval_strategy: steps
  eval_steps: 0.1
  save_steps: 0.1
  save_total_limit: 2
  keep_best: false
