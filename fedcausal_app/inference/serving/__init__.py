"""A saved model as an HTTP service, and a page for labelling. `docs/models.md` has both."""
