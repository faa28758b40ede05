# What `tattention train lm --model` changes in the defaults.
format_version: 1
task: lm
training:
  learning_rate: 3e-4
