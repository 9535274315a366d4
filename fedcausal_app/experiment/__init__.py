"""A run from start to finish: its folder, its checkpoints, its progress and its model."""
