"""The arithmetic of secure aggregation and differential privacy. It knows nothing of Flower."""
