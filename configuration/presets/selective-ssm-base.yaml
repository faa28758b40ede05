# 125M weights and no attention, so the cache does not grow.
model_type: t_attention
vocab_size: 32000
hidden_size: 768
num_hidden_layers: 12
num_attention_heads: 12
mixers: selective_ssm
