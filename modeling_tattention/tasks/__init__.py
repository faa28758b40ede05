"""Training and evaluation, on the stock Trainer."""
