"""A saved model as an HTTP service. `docs/serving.md` has its routes."""
