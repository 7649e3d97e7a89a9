"""The dataset type, file readers and image preprocessing."""
