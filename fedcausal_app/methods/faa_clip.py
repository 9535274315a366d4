"""FAA-CLIP (Wu et al., IEEE IoT Journal 2025): FedCLIP, with a private adversary at each site.

The published code aligns each site to the held-out domain's own images. Here the reference is a
Gaussian fitted to all the sources' features, so the target stays unseen.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from fedcausal_app.common.arrays import total
from fedcausal_app.methods.fedclip import AdaptedClassifier, FedCLIP, pairing_loss
from fedcausal_app.methods.local_state import restore, stash
from fedcausal_app.methods.options import FAACLIPOptions
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier, to_arrays

_HIDDEN = 512


class FAACLIP(FedCLIP):
    """FedCLIP, whose masked features must also fool a site's own adversary."""

    name = "faa-clip"
    options: FAACLIPOptions
    sums_suffice = True
    first_release_settings: ClassVar = {}

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        hidden = [nn.BatchNorm1d(backbone.width), nn.LeakyReLU()]
        return AdaptedClassifier(backbone, len(classes), *hidden)

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        features = local.features("train")[0].cpu().double()
        count = torch.tensor(float(len(features)))
        return {"sum": features.sum(dim=0), "square": fold(features.T @ features), "count": count}

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        sums = total(server.ask(server.examples, "moments", state).values())
        mean = torch.from_numpy(sums["sum"] / sums["count"])
        square = unfold(sums["square"] / sums["count"])
        values, axes = torch.linalg.eigh(square - mean.outer(mean))
        root = axes * values.clamp(min=0).sqrt() @ axes.T
        broadcast = to_arrays({"mean": mean.float(), "root": root.float()})
        return replace(super().begin(state, server), broadcast=broadcast)

    def start(self, local: LocalRound) -> None:
        self.adversary = nn.Sequential(
            *_block(local.model.backbone.width), *_block(_HIDDEN), nn.Linear(_HIDDEN, 1)
        ).to(local.device)
        restore(local.private, "adversary", self.adversary)
        self.optimizer = local.optimizer([*local.model.parameters(), *self.adversary.parameters()])
        self.random = local.random("reference")

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        model = local.model
        assert isinstance(model, AdaptedClassifier)
        adapted = model.adapt(model.backbone(images))
        loss = pairing_loss(model.head(adapted), labels)
        if not self.options.lambda_:
            return loss
        # One batch, or the adversary's batch norm would remove the difference that it looks for.
        both = normalize(torch.cat([reverse_gradient(adapted), self.reference(local, adapted)]))
        is_local = (torch.arange(len(both), device=local.device) < len(adapted)).float()
        guess = self.adversary(both).squeeze(1)
        return loss + self.options.lambda_ * binary_cross_entropy_with_logits(guess, is_local)

    @torch.no_grad()
    def reference(self, local: LocalRound, like: Tensor) -> Tensor:
        """Masked features drawn from the sources' Gaussian, in the shape of `like`."""
        noise = torch.randn(like.shape, generator=self.random, device=local.device)
        features = local.broadcast["mean"] + noise @ local.broadcast["root"]
        adapter = local.model.get_submodule("adapter")
        # On copies of the running statistics, which must describe real images alone.
        statistics = {name: buffer.clone() for name, buffer in adapter.named_buffers()}
        mask: Tensor = torch.func.functional_call(adapter, statistics, features)
        return mask * features

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        stash(local.private, "adversary", self.adversary)
        return {}


def reverse_gradient(values: Tensor) -> Tensor:
    """The same values, with the gradient negated."""
    return 2 * values.detach() - values


def _block(inputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, _HIDDEN), nn.BatchNorm1d(_HIDDEN), nn.ReLU()]
