"""The translation model, with the Wiener metric as attention scores and as a loss."""
