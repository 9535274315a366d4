"""Metrics and model selection. Nothing here knows of methods or of Flower."""
