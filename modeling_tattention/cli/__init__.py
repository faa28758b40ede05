"""The `tattention` command: argument parsing and printing."""
