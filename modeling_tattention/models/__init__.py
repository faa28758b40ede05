"""All that travels in a checkpoint: plain PyTorch, one folder for each family."""
