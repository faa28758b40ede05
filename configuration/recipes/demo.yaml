# `make demo`: the source of Python's standard library, for two minutes.
format_version: 3
task: lm
base: lm
training:
  max_time: 120
