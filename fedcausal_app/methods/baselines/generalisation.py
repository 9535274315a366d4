"""Baselines for domain generalisation. FedSDR has a file of its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedcausal_app.common.arrays import total
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import (
    AdjustmentOptions,
    FedIIROptions,
    FedSAMOptions,
    FedSROptions,
    MatchingOptions,
)
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import GaussianClassifier, as_gaussian, linear_classifier
from fedcausal_app.models.seeding import borrowed_stream


class FedSR(FedAvg):
    """FedSR (Nguyen et al., NeurIPS 2022): a Gaussian representation, with penalties on its length
    and on its divergence from its class's.
    """

    name = "fedsr"
    options: FedSROptions

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return GaussianClassifier(backbone, len(classes), self.options.width, self.options.draws)

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.random = local.random("latents")

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        model = local.model
        assert isinstance(model, GaussianClassifier)
        posterior = as_gaussian(model.encode(model.backbone(images)))
        z = posterior.sample(self.random)
        divergence = z.shape[1] * posterior.divergence(as_gaussian(model.references[labels]))
        penalties = self.options.l2r * z.norm(dim=1).mean() + self.options.cmi * divergence
        loss: Tensor = model.task.loss(model.head(z), labels) + penalties
        return loss


class FedIIR(FedAvg):
    """FedIIR (Guo et al., ICML 2023): penalises the distance of a batch's gradient at the head
    from a running mean over the sites.
    """

    name = "fediir"
    options: FedIIROptions
    step_cost = 1.5
    sums_suffice = True

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        features, labels = local.features("train")
        weight = self.weight_of_site(local.examples)
        head, task = local.model.head, local.model.task
        gradient = head_gradient(task.loss(head(features), labels), head).detach()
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


class FedSAM(FedAvg):
    """FedSAM (Qu et al., ICML 2022; Caldarola et al., ECCV 2022): each step climbs a distance ρ up
    the loss, takes the gradient there, and steps back.
    """

    name = "fedsam"
    handles_any_task = True
    options: FedSAMOptions
    step_cost = 2

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        if not self.options.rho:
            return super().build_model(backbone, classes)
        # The worst head within ρ of a zero head is the good one negated. Its gradient would teach
        # the backbone to hide the classes, so this head starts at random, well beyond ρ.
        return linear_classifier(backbone, len(classes))

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        parameters = [value for value in local.model.parameters() if value.requires_grad]
        with local.autocast(), borrowed_stream(local.device):  # both passes drop the same units
            loss = self.loss(local, images, labels)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        length = torch.stack([gradient.norm() for gradient in gradients]).norm()
        # The buffers go back too, so that running statistics count the batch once.
        self.saved = [(x, x.detach().clone()) for x in (*parameters, *local.model.buffers())]
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.add_(gradient * (self.options.rho / length.clamp(min=1e-12)))
        super().step(local, images, labels)
        return {"loss": loss}

    @torch.no_grad()
    def adjust_gradients(self, local: LocalRound) -> None:
        """Put the weights back, so that the optimiser steps from where the batch began."""
        for tensor, saved in self.saved:
            tensor.copy_(saved)


class FedDGGA(FedAvg):
    """FedAvg under the server rule `Adjustment`."""

    name = default_server_rule = "feddg-ga"
    options: AdjustmentOptions
    step_cost = 1.2


class FedOMG(FedAvg):
    """FedAvg under the server rule `Matching`."""

    name = default_server_rule = "fedomg"
    options: MatchingOptions
