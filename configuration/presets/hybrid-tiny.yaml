# The tiny preset with three selective state-space layers and one of T-Attention.
model_type: t_attention
hidden_size: 128
num_hidden_layers: 4
num_attention_heads: 4
mixers: [selective_ssm, t_attention, selective_ssm]
