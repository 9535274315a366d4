"""FedSAM (Qu et al., ICML 2022; Caldarola et al., ECCV 2022): each step follows the gradient at the
worst weights nearby."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedcausal_app.compatibility import FIRST
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedSAMOptions
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.seeding import borrowed_stream


class FedSAM(FedAvg):
    """Each step climbs a distance ρ up the loss, takes the gradient there, and steps back."""

    name = "fedsam"
    options: FedSAMOptions
    step_cost = 2

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        if not self.options.rho or self.settings.compatibility == FIRST:
            return super().build_model(backbone, classes)
        # The worst head within ρ of a zero head is the good one negated. Its gradient would teach
        # the backbone to hide the classes, so this head starts at random, well beyond ρ.
        return Classifier(backbone, nn.Linear(backbone.width, len(classes)))

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        parameters = [one for one in local.model.parameters() if one.requires_grad]
        with local.autocast(), borrowed_stream(local.device):  # both passes drop the same units
            loss = self.loss(local, images, labels)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        length = torch.stack([gradient.norm() for gradient in gradients]).norm()
        # The buffers go back too, so that running statistics count the batch once.
        self.saved = [(one, one.detach().clone()) for one in (*parameters, *local.model.buffers())]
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
