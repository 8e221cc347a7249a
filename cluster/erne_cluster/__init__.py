"""Erne on Ray Serve. Internal, but for `erne_cluster.app:build`, which Serve configs name."""
