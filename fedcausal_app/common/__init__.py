"""Small modules that any layer may use: arrays, events, names, seeds, hardware and windows."""
