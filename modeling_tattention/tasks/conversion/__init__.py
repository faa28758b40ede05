"""From a Llama checkpoint to one of our models."""
