"""Series and texts to classify, with their labels."""
