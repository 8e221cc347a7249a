"""The target model, the draft heads, and their checkpoints."""
