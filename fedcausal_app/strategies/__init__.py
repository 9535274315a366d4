"""Flower strategies. They talk to `fedcausal_app.client_app:app`."""

from fedcausal_app.strategies.site_strategy import FedUni, SiteStrategy

__all__ = ["FedUni", "SiteStrategy"]
