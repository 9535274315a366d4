"""FedIIR (Guo et al., ICML 2023): each site's gradient at the head stays near the federation's."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedcausal_app.common.arrays import total
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedIIROptions
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState


class FedIIR(FedAvg):
    """Penalises the distance of a batch's head gradient from a running mean over the sites."""

    name = "fediir"
    options: FedIIROptions
    step_cost = 1.5
    sums_suffice = True

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        features, labels = local.features("train")
        weight = self.weight_of_site(local.examples)
        head = local.model.head
        gradient = head_gradient(cross_entropy(head(features), labels), head).detach()
        return {"gradient": weight * gradient, "weight": torch.tensor(float(weight))}

    def prepare(self, state: ServerState, server: ServerRound) -> ServerState:
        sums = total(server.ask(server.sampled, "gradient", state).values())
        old, new = state.broadcast.get("gradient", 0), sums["gradient"] / sums["weight"]
        mean = np.asarray(self.options.ema * old + (1 - self.options.ema) * new, np.float32)
        return replace(state, broadcast={"gradient": mean})

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        loss = super().loss(local, images, labels)
        if not self.options.gamma:
            return loss
        distance = head_gradient(loss, local.model.head) - local.broadcast["gradient"]
        return loss + self.options.gamma * distance.square().sum()


def head_gradient(loss: Tensor, head: nn.Module) -> Tensor:
    """The gradient of `loss` at the head, as one vector that can itself be differentiated."""
    gradients = torch.autograd.grad(loss, list(head.parameters()), create_graph=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
