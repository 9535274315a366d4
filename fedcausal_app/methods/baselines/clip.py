"""Baselines on a frozen CLIP: zero-shot, and the methods that start from it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize

from fedcausal_app.common.arrays import total
from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.errors import InputError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.local_state import restore, stash
from fedcausal_app.methods.options import FAACLIPOptions, PromptFLOptions
from fedcausal_app.methods.prompts import anchor_weights, prompts_for, with_context
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models import is_published
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier, to_arrays
from fedcausal_app.models.heads import AdaptedClassifier, CosineClassifier
from fedcausal_app.models.text import Prompts
from fedcausal_app.settings import Settings

_ADVERSARY_WIDTH = 512


class ZeroShot(FedAvg):
    """Zero-shot CLIP (Radford et al., ICML 2021): picks the class whose prompt, such as "a photo of
    a dog.", is nearest to the image.
    """

    name = "zero-shot"
    handles_any_task = False
    backbone_family = "clip"
    sums_suffice = True
    trains = False
    starts_ready = True
    wants_text = True

    def check_settings(self) -> None:
        if is_published(self.settings.backbone) and not self.settings.frozen:
            raise InputError(f"{self.name} needs a frozen backbone. Unset 'frozen' and 'tune'.")

    def check_backbone(self) -> None:
        if not self.has_text:
            raise InputError(
                f"{self.name} needs a text encoder, and {self.settings.backbone} has none. Name a "
                "CLIP or SigLIP with its tokenizer, or leave 'backbone' unset."
            )

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return CosineClassifier(backbone, len(classes))

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        prompts = prompts_for(self.settings, server.classes)
        return replace(state, weights=state.weights | anchor_weights(prompts))


class FedCLIP(ZeroShot):
    """FedCLIP (Lu et al., IEEE Data Engineering Bulletin 2023): trains a shared mask on frozen
    features, with CLIP's contrastive loss.
    """

    name = "fedclip"
    trains = True

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return AdaptedClassifier(backbone, len(classes), batch_norm=False)

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        return pairing_loss(local.model(images), labels)


def pairing_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """CLIP's loss: each image picks its own text out of the batch's, and each text its image."""
    pairs = logits[:, labels]
    diagonal = torch.arange(len(labels), device=labels.device)
    return (cross_entropy(pairs, diagonal) + cross_entropy(pairs.T, diagonal)) / 2


class FAACLIP(FedCLIP):
    """FAA-CLIP (Wu et al., IEEE IoT Journal 2025): FedCLIP, with a private adversary at each site.

    The published code aligns each site to the held-out domain's own images. Here the reference is a
    Gaussian fitted to all the sources' features, so the target stays unseen.
    """

    name = "faa-clip"
    options: FAACLIPOptions
    sums_suffice = True

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return AdaptedClassifier(backbone, len(classes), batch_norm=True)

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
            *_block(local.model.backbone.width),
            *_block(_ADVERSARY_WIDTH),
            nn.Linear(_ADVERSARY_WIDTH, 1),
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
    return [nn.Linear(inputs, _ADVERSARY_WIDTH), nn.BatchNorm1d(_ADVERSARY_WIDTH), nn.ReLU()]


class PromptFL(ZeroShot):
    """PromptFL (Guo et al., IEEE TMC 2023): trains one prompt's context vectors through the frozen
    text tower, and nothing else.
    """

    name = "promptfl"
    options: PromptFLOptions
    trains = True
    sums_suffice = True
    learnt_broadcast = ("context",)

    @classmethod
    def default_settings(cls, settings: Settings) -> dict[str, Any]:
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
        model = local.model
        return model.task.loss(model.head(model.backbone(images), anchors), labels)

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        return {"context": self.context}

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        context = torch.from_numpy(self.average(updates, "extras")["context"])
        return with_context(state, self.prompts(server.classes), context)
