# The defaults of `tattention train translation --model`.
format_version: 3
task: translation
base: translation-adamw
training:
  # The rate and the decay are left open: 3e-4 and 0.1 under AdamW. If neither a rate nor an optimizer is named, a T5
  # gets adamw_relative at 3e-3, with no momentum and no decay.
  learning_rate: null
  weight_decay: null
  per_device_train_batch_size: 32
  eval_steps: 0.25  # on a CPU, a published model takes most of a minute to validate
  save_steps: 0.25
