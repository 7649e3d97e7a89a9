"""Weight encodings, quantizers and bit allocation."""
