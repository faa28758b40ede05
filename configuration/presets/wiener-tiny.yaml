# 1.4M weights besides the embedding. Learns Multi30k in minutes on a laptop.
model_type: wiener
vocab_size: 4000
hidden_size: 128
encoder_layers: 3
decoder_layers: 3
num_attention_heads: 4
hidden_dropout: 0.1
