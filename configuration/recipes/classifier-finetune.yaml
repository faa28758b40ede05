# The defaults of `tattention train classifier --model`.
format_version: 3
task: classifier
base: classifier
data:
  method: gradient
training:
  learning_rate: null  # 1e-4 for a reservoir, and for a language model 0.128 divided by its width
