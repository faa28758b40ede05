# A few units, all of which are trained. The default for gradient descent. The slowest unit spans a typical series.
model_type: reservoir_attention
num_units: 16
unit_size: 16
pooling: stats
classifier_dropout: 0.2
