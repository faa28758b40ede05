# The defaults of `tattention train translation --model`.
format_version: 3
task: translation
base: translation-adamw
training:
  learning_rate: 3e-4
