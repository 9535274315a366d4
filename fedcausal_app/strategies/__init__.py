"""Flower strategies. They talk to `fedcausal_app.client_app:app`."""

from fedcausal_app.strategies.named import CauFedCLIP, FedCausal, FedUni
from fedcausal_app.strategies.site_strategy import SiteStrategy

__all__ = ["CauFedCLIP", "FedCausal", "FedUni", "SiteStrategy"]
