"""The language model, with T-Attention's bases, function projection and temporal kernel."""
