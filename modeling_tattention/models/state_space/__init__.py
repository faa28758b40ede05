"""The block and the scans of the state-space mixers."""
