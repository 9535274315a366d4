"""CauFed-CLIP (under review, ICLR 2026).

Sites share the causal module and the G-prompt. Each keeps its own L-prompt. Without a text encoder
the prompts' anchors are learnt directly. `docs/methods.md` says where we depart from the paper.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedcausal_app.common.arrays import total
from fedcausal_app.errors import InputError, RefusalError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import CauFedCLIPOptions
from fedcausal_app.methods.prompts import SlowPrompt, prompts_for, with_context
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.methods.site_axes import fit_eraser
from fedcausal_app.models.backbones import Backbone, standardise
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import ConceptClassifier, CosineHead


class CauFedCLIP(FedAvg):
    """Trains the causal module against a shared G-prompt and each site's private L-prompt."""

    name = "caufed-clip"
    options: CauFedCLIPOptions
    backbone_family = "clip"
    sums_suffice = True
    head_cost = 4
    starts_ready = True
    wants_text = True
    learnt_broadcast = ("context",)
    budget_shares: ClassVar = {"class sums": 0.1}

    def check_settings(self) -> None:
        if self.settings.frozen and not (self.options.causal or self.options.learn_prompts):
            raise InputError(
                "With 'caufed-clip.causal' and 'caufed-clip.learn-prompts' both off, nothing is "
                "left to train. Switch one on; rounds=0 tests the start."
            )

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        options = self.options
        learnt = options.learn_prompts and not self.has_text
        shape = options.hidden, options.causal, learnt, self._site_axes, self._blends
        return ConceptClassifier(backbone, len(classes), *shape)

    @property
    def _is_damped(self) -> bool:
        return bool(self.options.damping and self.has_text and self.settings.frozen)

    @property
    def _blends(self) -> bool:
        """Under differential privacy, noise would decide zero-shot's share."""
        return self._is_damped and not self.settings.dp

    @property
    def _site_axes(self) -> int:
        """Finding them takes each site's own sums, of features that stay the same."""
        can_find = self.settings.frozen and self.options.causal and not self.settings.is_private
        return self.options.site_axes if can_find else 0

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        return {"sums": class_sums(local)}

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        if self.has_text:
            prompts = prompts_for(self.settings, server.classes)
            state = with_context(state, prompts, prompts.context())
            start = {"head.zero_shot": state.weights["head.anchors"]} if self._blends else {}
            return replace(state, weights=state.weights | start)
        sums = total(server.ask(server.examples, "class sums", state).values())["sums"]
        anchors = standardise(torch.from_numpy(sums))
        scale = np.asarray(self.options.scale, np.float32)
        head = {"head.anchors": anchors.numpy(), "head.scale": scale}
        return replace(state, weights=state.weights | head)

    def start(self, local: LocalRound) -> None:
        options, head = self.options, local.model.head
        assert isinstance(head, CosineHead)
        if "context" in local.broadcast and not self.has_text:
            raise RefusalError(
                f"Site {local.site!r} has the encoder without its tokenizer. Copy all of its files."
            )
        parameters: list[Tensor] = list(local.model.parameters())
        self.concepts = concept_sums(local) if self._site_axes else {}
        # Adam's steps keep their length however little there is to mend, and then only harm.
        share = min(2 * training_error(local), 1) if self._is_damped else 1
        self.random = local.random("latents")
        self.prompts: dict[str, SlowPrompt] = {}
        self.anchors = dict.fromkeys("gl", head.anchors)
        if self.has_text and options.learn_prompts:
            prompts = prompts_for(self.settings, local.classes, local.device)
            contexts = {"g": local.broadcast["context"]}
            if options.l_prompt:
                contexts["l"] = local.private.get("l-prompt", prompts.context())
            once = options.prompt_step != "epoch"
            for name, context in contexts.items():
                self.prompts[name] = SlowPrompt(
                    local, prompts, context, share * options.prompt_lr, once
                )
        elif not self.has_text and options.l_prompt:
            if "l-prompt" not in local.private:
                local.private["l-prompt"] = standardise(class_sums(local))
            local.private["l-prompt"].requires_grad_(options.learn_prompts)
            self.anchors["l"] = local.private["l-prompt"]
            parameters.append(self.anchors["l"])
        self.optimizer = local.optimizer(parameters, share * self.settings.lr)

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        for name, prompt in self.prompts.items():
            prompt.before_step(len(labels))
            self.anchors[name] = prompt.anchors
        model, options = local.model, self.options
        assert isinstance(model, ConceptClassifier)
        with local.autocast():
            features = model.backbone(images)
        s = z = c = x = standardise(features)
        terms = {}
        if model.causal:
            s, z, c, negative_elbo = model.causal.sample(x, self.random)
            terms["elbo"] = options.elbo * negative_elbo
        terms["label"] = model.task.loss(model.head(model.eraser(c), self.anchors["g"]), labels)
        for name, latent, weight in (("g", s, options.g_prompt), ("l", z, options.l_prompt)):
            if weight:
                logits = model.head(latent, self.anchors[name])
                terms[f"{name}-prompt"] = weight * prompt_loss(logits, labels)
        loss = torch.stack(list(terms.values())).sum()
        local.descend(loss, self.optimizer)
        return {"loss": loss, **terms}

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        for prompt in self.prompts.values():
            prompt.descend()
        if "l" in self.prompts:
            local.private["l-prompt"] = self.prompts["l"].context
        sent = self.concepts | ({"context": self.prompts["g"].context} if self.prompts else {})
        return sent | ({"zero-shot error": zero_shot_error(local)} if self._blends else {})

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        state = super().aggregate(state, updates, server)
        if self._site_axes:
            eraser = fit_eraser(updates, server.domains, self._site_axes)
            state = replace(state, weights=state.weights | eraser)
        if self._blends:  # what training gains at the sources, it partly loses at other domains
            error = self.average(updates, "extras")["zero-shot error"]
            share = np.asarray(np.clip(0.5 - error, 0, 0.5), np.float32)
            state = replace(state, weights=state.weights | {"head.share": share})
        if not (self.has_text and self.options.learn_prompts):
            return state
        context = torch.from_numpy(self.average(updates, "extras")["context"])
        return with_context(state, prompts_for(self.settings, server.classes), context)


def class_sums(local: LocalRound) -> Tensor:
    """The sum of the site's standardised training features for each class."""
    features, labels = local.features("train")
    return local.model.task.targets(labels, len(local.classes)).T @ standardise(features)


@torch.no_grad()
def concept_sums(local: LocalRound) -> dict[str, Tensor]:
    """Each class's count, and its sum of the shared model's concepts before any erasing."""
    features, labels = local.features("train")
    members = local.model.task.targets(labels, len(local.classes)).T
    concepts = local.model.get_submodule("causal")(standardise(features))
    return {"sums": members @ concepts, "counts": members.sum(dim=1)}


@torch.no_grad()
def training_error(local: LocalRound) -> float:
    """The share of the site's training images that the shared model gets wrong."""
    features, labels = local.features("train")
    return (local.model.classify(features).argmax(dim=1) != labels).float().mean().item()


@torch.no_grad()
def zero_shot_error(local: LocalRound) -> Tensor:
    """The share of the site's training images that zero-shot gets wrong."""
    (features, labels), head = local.features("train"), local.model.head
    logits: Tensor = head(features, head.zero_shot)
    return (logits.argmax(dim=1) != labels).float().mean()


def prompt_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 3, with the images of one class as each other's positives instead of negatives."""
    pairs = logits[:, labels]
    positives = pairs.masked_fill(labels[:, None] != labels, -torch.inf)
    both_ways = [pairs.logsumexp(dim) - positives.logsumexp(dim) for dim in (0, 1)]
    return torch.stack(both_ways).mean()
