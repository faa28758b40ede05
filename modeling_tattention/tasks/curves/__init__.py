"""Fitting, scoring and drawing curves."""
