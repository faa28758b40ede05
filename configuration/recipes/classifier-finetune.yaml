# What `tattention train classifier --model` changes in the defaults.
format_version: 1
task: classifier
data:
  method: gradient
training:
  learning_rate: 1e-4
