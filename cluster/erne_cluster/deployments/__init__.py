"""The Serve deployments, and how they find each other."""
