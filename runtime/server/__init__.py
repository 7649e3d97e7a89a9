"""An HTTP server for the Open Inference Protocol."""
