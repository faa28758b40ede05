# The poster's model, for gradient descent: no groups, no leak, and one slot for each input.
model_type: reservoir_attention
num_units: 8
unit_size: 16
context_length: 4
truncation_length: 4  # the poster stops gradients after a context
min_leak: 1
input_fraction: 1e-9
pooling: mean
