"""The frontend for an existing `.onnx` file. Its nodes are kept; torch runs them only for statistics and gradients."""
