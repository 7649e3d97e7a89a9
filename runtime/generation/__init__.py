"""Running the directory of a generative model: its layout, the KV cache, and greedy decoding."""
