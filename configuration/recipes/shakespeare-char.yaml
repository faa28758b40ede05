# nanoGPT's CPU benchmark. Pass tiny Shakespeare's input.txt as --train; its last tenth is held out.
format_version: 3
task: lm
base: lm-adamw
preset: tiny
data:
  tokenizer: char
  context_length: 64
  holdout_from: end
training:
  max_steps: 2000
  per_device_train_batch_size: 12
  learning_rate: 3e-3
  keep_best: false
  bf16: null  # on a GPU only
