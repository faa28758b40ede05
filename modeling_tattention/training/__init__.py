"""One run on the stock Trainer: its recipe, folder, callbacks and card."""
