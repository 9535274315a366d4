"""Find what would spoil a result: mismatched classes, duplicates, leaks and confounding."""
