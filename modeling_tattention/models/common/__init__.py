"""What the families share: the base config and model, saving, norm, MLP, positions, context and caches."""
