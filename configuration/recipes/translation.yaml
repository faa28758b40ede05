# What the defaults of `tattention train translation` change in translation-v1. Every other translation recipe lists
# only what it changes.
format_version: 2
task: translation
training:
  max_steps: 1500
  optim: shampoo
  learning_rate: 4e-3
  warmup_steps: 0.05
