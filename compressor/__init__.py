"""The PyTorch side: loading, tracing, training, pruning and quantizing models. Never imports onnx."""
