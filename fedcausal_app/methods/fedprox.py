"""FedProx (Li et al., MLSys 2020): a site's loss gains (μ/2)·‖w - w_server‖²."""

from pydantic import Field

from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.settings import Options


class FedProxOptions(Options):
    mu: float = Field(0.001, ge=0, description="μ: pull toward the server's weights.")


class FedProx(FedAvg):
    name = "fedprox"
    options_type = FedProxOptions
    options: FedProxOptions

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.received = [parameter.detach().clone() for parameter in local.model.parameters()]

    def adjust_gradients(self, local: LocalRound) -> None:
        for parameter, received in zip(local.model.parameters(), self.received, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - received, alpha=self.options.mu)
