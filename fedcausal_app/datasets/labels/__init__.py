"""Understand a label file: its columns, its labels, and which image each row means."""
