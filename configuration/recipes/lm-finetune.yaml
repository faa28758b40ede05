# The defaults of `tattention train lm --model`.
format_version: 3
task: lm
base: lm-adamw
training:
  learning_rate: 3e-4
