"""Decode a file to an upright 8-bit picture, whatever its format and depth, and resize it."""
