# The defaults of `tattention train lm`.
format_version: 3
task: lm
base: lm-no-memory
model:  # for every preset
  sliding_window: auto  # as long as the windows that it trains on
  match_reach: 32768
