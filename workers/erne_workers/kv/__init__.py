"""Pages of the KV cache, and the features stored beside them."""
