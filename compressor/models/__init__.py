"""Model loading, built-in architectures, and binding a model to its data."""
