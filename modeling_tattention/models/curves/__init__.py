"""Time-aware embeddings, and the time update."""
