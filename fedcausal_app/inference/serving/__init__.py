"""A saved model as an HTTP service. `docs/models.md` has its routes."""
