"""FedProx (Li et al., MLSys 2020): a site's loss gains (μ/2)·‖w - w_server‖²."""

from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedProxOptions
from fedcausal_app.methods.rounds import LocalRound


class FedProx(FedAvg):
    """Adds the proximal term's gradient, μ·(w - w_server), before each step."""

    name = "fedprox"
    options: FedProxOptions

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.received = [parameter.detach().clone() for parameter in local.model.parameters()]

    def adjust_gradients(self, local: LocalRound) -> None:
        for parameter, received in zip(local.model.parameters(), self.received, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - received, alpha=self.options.mu)
