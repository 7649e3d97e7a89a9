"""ONNX graphs with a KV cache, for the causal and encoder-decoder models of transformers."""
