"""Files on disk: how they are written and read, a run's folder, the cache, and older formats."""
