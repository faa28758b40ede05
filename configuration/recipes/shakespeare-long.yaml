# nanoGPT's GPU benchmark, in about half an hour on one core. Pass tiny Shakespeare's input.txt as --train.
format_version: 3
task: lm
base: lm-no-memory  # the benchmark fixes the context
data:
  tokenizer: char
  context_length: 256
  holdout_from: end
model:
  hidden_size: 192
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 3
  ngram_length: 1  # over ten passes, a table would learn the text by heart
  hidden_dropout: 0.1
training:
  max_steps: 5000
  per_device_train_batch_size: 8
  learning_rate: 3e-3
  weight_decay: 0.2
