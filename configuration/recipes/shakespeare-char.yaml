# nanoGPT's CPU benchmark. Pass tiny Shakespeare's input.txt as --train; its last tenth is held out.
format_version: 1
task: lm
preset: tiny
data:
  tokenizer: char
  context_length: 64
training:
  max_steps: 2000
  per_device_train_batch_size: 12
  learning_rate: 3e-3
