"""Reads users' files into examples."""
