"""Admits requests, spreads them over verifiers, and resumes them when one is lost."""
