# 0.54M weights besides the embedding. Trains in minutes on a laptop.
model_type: t_attention
hidden_size: 128
num_hidden_layers: 4
num_attention_heads: 4
