# The tiny preset with the time-invariant state-space mixer.
model_type: t_attention
hidden_size: 128
num_hidden_layers: 4
num_attention_heads: 4
mixers: ssm
