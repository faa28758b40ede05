# 65M weights, like the base Transformer that the Wiener attention paper compares with.
model_type: wiener
vocab_size: 37000
hidden_size: 512
intermediate_size: 1472
encoder_layers: 6
decoder_layers: 6
num_attention_heads: 8
hidden_dropout: 0.1
