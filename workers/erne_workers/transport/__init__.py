"""The wire between a verifier and its drafters."""
