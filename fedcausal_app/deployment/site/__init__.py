"""A deployed site: what it lets run, its connection, its record, and the models that it gets."""
