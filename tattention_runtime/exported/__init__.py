"""Runs exported models on ONNX Runtime."""
