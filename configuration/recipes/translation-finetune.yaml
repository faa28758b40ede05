# What `tattention train translation --model` changes in the defaults.
format_version: 1
task: translation
training:
  learning_rate: 3e-4
