"""Pruning during training: lottery tickets and Early-Bird."""
