"""Baselines against client drift, by which a site's steps lead away from the joint minimum."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, softplus

from fedcausal_app.common.arrays import select
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.local_state import restore, stash
from fedcausal_app.methods.options import FedProxOptions, MoonOptions
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import ProjectedClassifier


class FedProx(FedAvg):
    """FedProx (Li et al., MLSys 2020): a site's loss gains (μ/2)·‖w - w_server‖²."""

    name = "fedprox"
    handles_any_task = True
    options: FedProxOptions

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.received = [parameter.detach().clone() for parameter in local.model.parameters()]

    def adjust_gradients(self, local: LocalRound) -> None:
        for parameter, received in zip(local.model.parameters(), self.received, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - received, alpha=self.options.mu)


class Scaffold(FedAvg):
    """SCAFFOLD (Karimireddy et al., ICML 2020): a gradient gains the shared control variate, and
    loses the site's. Only the parameters that train have one.

    A site's variate is the mean of its round's gradients. Under plain SGD that is the paper's
    formula, and unlike the formula it keeps its scale under momentum and Adam.
    """

    name = "scaffold"
    handles_any_task = True
    sums_suffice = True

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.trainable = {n: p for n, p in local.model.named_parameters() if p.requires_grad}
        self.sums = {name: torch.zeros_like(p) for name, p in self.trainable.items()}
        self.previous = {name: local.private.get(f"variate/{name}", 0.0) for name in self.sums}
        self.corrections = {
            n: local.broadcast.get(n, 0.0) - old for n, old in self.previous.items()
        }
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
        return {f"change/{name}": variates[name] - old for name, old in self.previous.items()}

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        """The shared variate stays the mean over all sites, whether they trained or not."""
        everyone = sum(map(self.weight_of_site, server.examples.values()))
        share = sum(self.weight_of_site(update.examples) for update in updates) / everyone
        changes = select(self.average(updates, "extras"), "change")
        shared = {n: state.broadcast.get(n, 0) + share * change for n, change in changes.items()}
        return replace(super().aggregate(state, updates, server), broadcast=shared)


class Moon(FedAvg):
    """MOON (Li et al., CVPR 2021): from a site's second round on, features move toward the
    server's model, and away from the site's last one.
    """

    name = "moon"
    handles_any_task = True
    options: MoonOptions
    step_cost = 1.7

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return ProjectedClassifier(backbone, len(classes), self.options.projection)

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.encoder = nn.Sequential(local.model.backbone, local.model.get_submodule("projection"))
        self.references: list[nn.Module] = []
        # On a first visit there is nothing to move away from.
        if any(key.startswith("last/") for key in local.private):
            self.references = [deepcopy(self.encoder).eval() for _ in ("received", "last")]
            restore(local.private, "last", self.references[1])

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        projected = self.encoder(images)
        loss = local.model.task.loss(local.model.head(projected), labels)
        if not self.references:
            return loss
        with torch.no_grad():
            received, last = (reference(images) for reference in self.references)
        contrast = model_contrast(projected, received, last, self.options.temperature)
        return loss + self.options.mu * contrast

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        if self.options.mu:
            stash(local.private, "last", self.encoder)
        return {}


def model_contrast(current: Tensor, received: Tensor, last: Tensor, temperature: float) -> Tensor:
    """MOON's loss: low where `current` is nearer to `received` than to `last`, by cosine."""
    lead = cosine_similarity(current, last) - cosine_similarity(current, received)
    return softplus(lead / temperature).mean()
