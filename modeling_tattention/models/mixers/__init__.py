"""The interface of a sequence mixer, the registry, and a file for each mixer."""
