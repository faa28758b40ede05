# The shape of the T-Attention paper's experiments: 3.2M weights besides the embedding.
model_type: t_attention
hidden_size: 256
num_hidden_layers: 6
num_attention_heads: 2
