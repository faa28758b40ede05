# 0.2M weights besides the embeddings. On a CPU, it learns the most in a few minutes.
model_type: t_attention
hidden_size: 128
intermediate_size: 256
num_hidden_layers: 2
num_attention_heads: 2
