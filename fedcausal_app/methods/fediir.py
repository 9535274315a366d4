"""FedIIR (Guo et al., ICML 2023): each site's gradient at the head stays near the federation's."""

from dataclasses import replace

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedcausal_app.arrays import total
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState
from fedcausal_app.settings import Options


class FedIIROptions(Options):
    gamma: float = Field(1e-3, ge=0, description="γ: weight of the gradient's distance.")
    ema: float = Field(0.95, ge=0, lt=1, description="Share of the old mean gradient that is kept.")


class FedIIR(FedAvg):
    name = "fediir"
    options_type = FedIIROptions
    options: FedIIROptions

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        features, labels = local.features("train")
        head, weight = local.model.head, self.weight_of_site(local.examples)
        gradient = head_gradient(cross_entropy(head(features), labels), head).detach()
        return {"gradient": weight * gradient, "weight": torch.tensor(float(weight))}

    def prepare(self, state: ServerState, server: ServerRound) -> ServerState:
        sums, kept = total(server.ask(server.sampled, "gradient", state).values()), self.options.ema
        old, new = state.broadcast.get("gradient", 0), sums["gradient"] / sums["weight"]
        mean = np.asarray(kept * old + (1 - kept) * new, np.float32)
        return replace(state, broadcast={"gradient": mean})

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        loss = super().loss(local, images, labels)
        if not self.options.gamma:
            return loss
        distance = head_gradient(loss, local.model.head) - local.broadcast["gradient"]
        return loss + self.options.gamma * distance.square().sum()


def head_gradient(loss: Tensor, head: nn.Module) -> Tensor:
    """As one vector, which can itself be differentiated."""
    gradients = torch.autograd.grad(loss, list(head.parameters()), create_graph=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
