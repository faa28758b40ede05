"""`tattention compare`: language models side by side, by their time to a reference's loss."""
