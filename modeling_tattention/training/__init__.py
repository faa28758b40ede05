"""One run on the stock Trainer: its recipe, folder, callbacks and card."""

CONFUSION_FILE = "confusion_matrix.png"  # in a run's folder; named here, where no torch is needed to read it
