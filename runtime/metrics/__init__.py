"""Output metrics, their tolerances and confidence intervals."""
