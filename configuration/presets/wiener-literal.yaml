# wiener-tiny with the paper's formula to the letter: softmin(WSM(Q, K) / √d) V.
model_type: wiener
vocab_size: 4000
hidden_size: 128
encoder_layers: 3
decoder_layers: 3
num_attention_heads: 4
hidden_dropout: 0.1
wiener_metric: plain
wiener_filter_scale: 2
wiener_eps: 1e-4
wiener_normalize: false
wiener_scale: 1
wiener_learn_scale: false
