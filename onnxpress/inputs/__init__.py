"""Binds data to an `.onnx` file: one to evaluate or time, or one to compress."""
