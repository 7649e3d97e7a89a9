"""Graph rewrites that preserve the function of a model."""
