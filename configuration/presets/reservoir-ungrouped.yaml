# The poster's wiring with leaks, for the closed form. The default for texts, and with group_size=null.
model_type: reservoir_attention
num_units: 64
unit_size: 10
num_scales: 12  # at most; they span up to a quarter of a series
input_fraction: 0.6
pooling: stats
