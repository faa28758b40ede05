# Small groups of units, for the closed form. The default for series, as `reservoir` and as `reservoir-quick`.
# The number of units, their gaps and their inputs follow from the channels and the length of the series.
model_type: reservoir_attention
unit_size: 4
group_size: 4
updates_per_gap: 4
pooling: shares
hidden_act: relu
weight_gain: 3.0
