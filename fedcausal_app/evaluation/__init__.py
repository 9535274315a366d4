"""Metrics, intervals, model selection, and the scores of stored runs."""
