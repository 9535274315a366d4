"""A saved model: its files, predictions from it, and its export."""
