# The Wiener attention paper's experiment. It has not been trained out, and its settings are not tuned.
# 100,000 steps of about 25,000 tokens a side, the base Transformer's budget, on one device. On N devices, divide
# gradient_accumulation_steps by N. Score it on newstest2014 with:
#   tattention evaluate DIR --data wmt/wmt14 --dataset-config fr-en --split test --source-column en --target-column fr
format_version: 3
task: translation
base: translation-adamw
preset: wiener-base
data:
  train: wmt/wmt14
  dataset_config: fr-en
  source_column: en
  target_column: fr
  eval_split: validation
  streaming: true
training:
  max_steps: 100_000
  per_device_train_batch_size: 96
  gradient_accumulation_steps: 8
  learning_rate: 7e-4
  warmup_steps: 0.04
  logging_steps: 0.001
  eval_steps: 0.02
  save_steps: 0.02
