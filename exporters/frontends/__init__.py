"""From a source model to an ONNX template without weights."""
