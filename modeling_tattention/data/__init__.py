"""Tokenizers and batches, which need transformers or torch. The readers of files are in `tattention_runtime.data`."""
