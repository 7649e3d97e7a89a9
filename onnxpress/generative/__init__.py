"""From a generative `hf:` model to its directory: loading, verification and output."""
