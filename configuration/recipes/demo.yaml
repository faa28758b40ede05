# `make demo`: the source of Python's standard library, for two minutes.
format_version: 2
task: lm
training:
  max_time: 120
