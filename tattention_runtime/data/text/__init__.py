"""Corpora, tokenizers, windows of tokens, and word vectors."""
