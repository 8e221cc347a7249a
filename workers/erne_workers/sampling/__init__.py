"""Exact, seeded sampling."""
