"""Decoded pixels and features on disk, shared by all runs and processes."""
