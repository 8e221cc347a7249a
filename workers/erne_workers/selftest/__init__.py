"""`python -m erne_workers.selftest`: checks and times this machine's fast path, on random weights."""
