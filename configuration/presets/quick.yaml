# What `train lm` trains by default: 0.2M weights besides the embeddings. On a CPU, it learns the most in a few minutes.
model_type: t_attention
vocab_size: 1024
max_position_embeddings: 128
hidden_size: 128
intermediate_size: 256
num_hidden_layers: 2
num_attention_heads: 2
gate_and_path: true
ngram_length: 3
