"""The entropy coder, and the ONNX subgraphs that decode weights at load time."""
