"""PromptFL (Guo et al., IEEE TMC 2023): sites learn one prompt together, and nothing else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.compatibility import FIRST
from fedcausal_app.methods.options import PromptFLOptions
from fedcausal_app.methods.prompts import prompts_for, with_context
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.methods.zero_shot import ZeroShot
from fedcausal_app.models.text import Prompts
from fedcausal_app.settings import Settings


class PromptFL(ZeroShot):
    """Trains a prompt's context vectors through the frozen text tower, and averages them."""

    name = "promptfl"
    options: PromptFLOptions
    trains = True
    sums_suffice = True
    learnt_broadcast = ("context",)

    @classmethod
    def default_settings(cls, settings: Settings) -> dict[str, Any]:
        if settings.compatibility == FIRST:  # as published
            return super().default_settings(settings) | {"optimizer": "sgd", "weight-decay": 5e-4}
        return super().default_settings(settings) | {"lr": 3e-2, f"{cls.name}.tokens": 0}

    def prompts(self, classes: Sequence[str], device: str | torch.device = "cpu") -> Prompts:
        """The classes' prompts, with `words`, or a placeholder for each token, as the context."""
        words = self.options.words or " ".join(["x"] * self.options.tokens)
        return prompts_for(self.settings, classes, torch.device(device), words)

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        prompts = self.prompts(server.classes)
        context = prompts.context()
        if self.options.tokens and not self.options.words:
            random = torch.Generator().manual_seed(derive_seed(self.settings.seed, "context"))
            context = 0.02 * torch.randn(context.shape, generator=random)
        return with_context(state, prompts, context)

    def start(self, local: LocalRound) -> None:
        self.sentences = self.prompts(local.classes, local.device)
        self.context = nn.Parameter(local.broadcast["context"].clone())
        self.optimizer = local.optimizer([self.context])

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        anchors = self.sentences.anchors(self.context)
        return cross_entropy(local.model.head(local.model.backbone(images), anchors), labels)

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        return {"context": self.context}

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        context = torch.from_numpy(self.average(updates, "extras")["context"])
        return with_context(state, self.prompts(server.classes), context)
