# The defaults of `tattention train translation --model`.
format_version: 3
task: translation
base: translation-adamw
training:
  learning_rate: 3e-4
  per_device_train_batch_size: 32
  eval_steps: 0.25  # on a CPU, a published model takes most of a minute to validate
  save_steps: 0.25
