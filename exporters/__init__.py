"""From a traced graph and its compressed weights to a verified, self-decoding ONNX file."""
