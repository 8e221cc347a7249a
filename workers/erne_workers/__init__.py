"""The engine: plain PyTorch, no Ray. Internal: every name in this package may change."""
