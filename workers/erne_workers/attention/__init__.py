"""Paged attention over prefixes and trees."""
