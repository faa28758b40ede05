"""Writes a model as ONNX graphs, in a folder that `runtime` runs."""
