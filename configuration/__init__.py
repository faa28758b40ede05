"""Presets (model sizes) and recipes (training runs) as data files, with their loader."""
