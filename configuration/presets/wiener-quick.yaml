# 0.8M weights besides the embedding. On a CPU, it learns the most from some 30,000 pairs in ten minutes.
model_type: wiener
vocab_size: 4000
hidden_size: 128
intermediate_size: 256
encoder_layers: 2
decoder_layers: 2
num_attention_heads: 4
