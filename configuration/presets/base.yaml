# 124M weights, with T-Attention in every layer.
model_type: t_attention
vocab_size: 32000
hidden_size: 768
num_hidden_layers: 21
num_attention_heads: 12
