"""Latency, memory and operator profiles of `.onnx` files."""
