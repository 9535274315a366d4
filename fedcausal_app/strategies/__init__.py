"""Flower strategies. `RobustFedAvg` and `FedOMG` talk to stock clients, the others to ours."""

from fedcausal_app.strategies.named import CauFedCLIP, FedCausal, FedUni
from fedcausal_app.strategies.site_strategy import SiteStrategy
from fedcausal_app.strategies.stock import FedOMG, RobustFedAvg

__all__ = ["CauFedCLIP", "FedCausal", "FedOMG", "FedUni", "RobustFedAvg", "SiteStrategy"]
