"""Readers of users' files, tokenizer training and task generators."""
