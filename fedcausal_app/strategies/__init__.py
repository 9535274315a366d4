"""Flower strategies. `RobustFedAvg` and `FedOMG` talk to stock clients, the others to ours."""

from fedcausal_app.strategies.named import CauFedCLIP, FedCausal, FedUni
from fedcausal_app.strategies.robust_fedavg import FedOMG, RobustFedAvg
from fedcausal_app.strategies.site_strategy import SiteStrategy

__all__ = ["CauFedCLIP", "FedCausal", "FedOMG", "FedUni", "RobustFedAvg", "SiteStrategy"]
