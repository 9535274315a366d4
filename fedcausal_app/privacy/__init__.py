"""What may leave a site, and the arithmetic of secure aggregation and differential privacy."""
