# The defaults of `tattention train classifier --model`.
format_version: 3
task: classifier
base: classifier
data:
  method: gradient
training:
  learning_rate: 1e-4
