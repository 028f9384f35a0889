"""Loading, tree packing and chunked log-probs over `transformers` models."""
