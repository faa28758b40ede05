"""The scans of the state-space mixers."""
