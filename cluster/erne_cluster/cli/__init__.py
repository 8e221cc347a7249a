"""The `erne` command."""
