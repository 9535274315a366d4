"""The analyses of a trained model: what each site sums, and what the server makes of it."""
