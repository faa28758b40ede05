# 0.54M weights besides the embedding. Trains in minutes on a laptop.
hidden_size: 128
num_hidden_layers: 4
num_attention_heads: 4
