"""SCAFFOLD (Karimireddy et al., ICML 2020): control variates cancel each site's drift.

A site's variate is the mean of its round's gradients. Under plain SGD that is the paper's formula,
and unlike the formula it keeps its scale under momentum and Adam.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedcausal_app.common.arrays import select
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update


class Scaffold(FedAvg):
    """Adds the shared control variate to each gradient, and subtracts the site's own.

    Only the parameters that train have a variate.
    """

    name = "scaffold"
    sums_suffice = True

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.trainable = {n: p for n, p in local.model.named_parameters() if p.requires_grad}
        self.sums = {name: torch.zeros_like(p) for name, p in self.trainable.items()}
        self.own = {name: local.private.get(f"variate/{name}", 0.0) for name in self.sums}
        self.corrections = {n: local.broadcast.get(n, 0.0) - own for n, own in self.own.items()}
        self.steps = 0

    def adjust_gradients(self, local: LocalRound) -> None:
        self.steps += 1
        for name, parameter in self.trainable.items():
            if parameter.grad is not None:
                # Not finite after an overflow in half precision, which the optimiser skips.
                self.sums[name] += parameter.grad.nan_to_num(0, 0, 0)
                parameter.grad += self.corrections[name]

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        variates = {name: summed / self.steps for name, summed in self.sums.items()}
        local.private |= {f"variate/{name}": variate for name, variate in variates.items()}
        return {f"change/{name}": variates[name] - own for name, own in self.own.items()}

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        """The shared variate stays the mean over all sites, whether they trained or not."""
        everyone = sum(map(self.weight_of_site, server.examples.values()))
        share = sum(self.weight_of_site(update.examples) for update in updates) / everyone
        changes = select(self.average(updates, "extras"), "change")
        shared = {n: state.broadcast.get(n, 0) + share * change for n, change in changes.items()}
        return replace(super().aggregate(state, updates, server), broadcast=shared)
