"""Post-training structured pruning of channels, attention heads, blocks and resolution."""
