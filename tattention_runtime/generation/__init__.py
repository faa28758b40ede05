"""Turns a prompt into streamed text. Checkpoints and exported models share all of it."""
