# 124M weights. Only every third layer attends, and has a cache that grows.
model_type: t_attention
vocab_size: 32000
hidden_size: 768
num_hidden_layers: 14
num_attention_heads: 12
mixers: [selective_ssm, t_attention, selective_ssm]
