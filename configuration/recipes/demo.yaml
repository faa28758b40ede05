# `make demo`: Python's language reference, in under two minutes on two cores.
format_version: 1
task: lm
preset: tiny
model:
  hidden_dropout: 0.1  # ten passes over so small a text would overfit without it
training:
  max_steps: 1200
