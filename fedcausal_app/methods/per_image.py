"""A frozen encoder's linear head, fitted so that each image has a bounded effect.

All that a site sends is a sum over its images, to which one image adds a vector no longer than 1.
The site's runtime adds the noise. `docs/security.md` describes the three sums.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedcausal_app.common.arrays import Arrays, total
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.backbones import Backbone, standardise
from fedcausal_app.models.classifier import Classifier, to_arrays

# An image's unit length is split between its features and its count, which needs far less.
_FEATURES, _COUNT = math.sqrt(0.9), math.sqrt(0.1)
_PENALTY = 1.0  # fixed, since choosing one would cost budget
_SCALE = 10.0  # turns ridge scores into logits


class PerImage(FedAvg):
    """Trains in place of `method` under `dp.unit=image`, with that method's model and options."""

    takes_steps = False
    budget_shares: ClassVar = {"class sums": 0.3, "moments": 0.6}

    def __init__(self, method: FedAvg) -> None:
        vars(self).update(vars(method), name=method.name)  # its settings, options and server rule
        self._method = method

    @property
    def starts_ready(self) -> bool:
        return self._method.starts_ready

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return self._method.build_model(backbone, classes)

    # At a site

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        features, labels = local.features("train")
        unit = normalize(features.cpu().double())
        if question == "class sums":
            members = local.model.task.targets(labels.cpu(), len(local.classes)).double()
            return {"sums": members.T @ pad(_FEATURES * unit, (0, 1), value=_COUNT)}
        offsets = unit - local.broadcast["centre"].cpu()
        centred = _shortened(offsets / float(local.broadcast["radius"]))
        return {"moments": fold(centred.T @ centred)}

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        """The sum of the images' clipped gradients of the cross-entropy, in units of `dp.clip`."""
        features, labels = local.features("train")
        assert self.settings.dp
        with torch.no_grad():
            predicted = local.model.task.probabilities(local.model.classify(features))
        errors = (predicted - local.model.task.targets(labels, len(local.classes))).cpu().double()
        inputs = standardise(features) if self._method.standardises_features else features
        inputs = pad(inputs.cpu().double(), (0, 1), value=1)
        lengths = errors.norm(dim=1) * inputs.norm(dim=1)
        return {"gradient": (errors / lengths.clamp(min=self.settings.dp.clip)[:, None]).T @ inputs}

    # At the server

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        """Solve the ridge regression from two noisy sums, if the method starts from one."""
        if not self.starts_ready:
            return state
        noise = {}

        def ask(question: str, broadcast: Arrays) -> Any:
            answers = server.ask(server.examples, question, replace(state, broadcast=broadcast))
            noise[question] = server.noise()
            return next(iter(total(answers.values()).values()))

        released = torch.from_numpy(ask("class sums", {}))
        sums, counts = released[:, :-1] / _FEATURES, (released[:, -1] / _COUNT).clamp(min=1)
        width = sums.shape[1]
        images = float(counts.sum())
        mean = _shortened(sums.sum(dim=0, keepdim=True) / images)[0]
        # Around their mean the features are shorter, so the same noise hides less of them. A head
        # on raw features can have no bias, and so no centre.
        has_bias = self._method.standardises_features
        centre = (mean if has_bias else torch.zeros_like(mean)).float()
        radius = math.sqrt(max(1 - float(centre @ centre), 0.01))
        sent = {"centre": centre.numpy(), "radius": np.asarray(radius, np.float32)}
        moments = unfold(ask("moments", sent))

        values, axes = torch.linalg.eigh(moments)
        values = values.clamp(min=0)
        penalty = (getattr(self.options, "penalty", None) or _PENALTY) * images / width
        penalty += 2 * noise["moments"] * math.sqrt(width)  # the noise's largest eigenvalue
        inverse = axes / (values + penalty) @ axes.T * images / radius**2
        # A rare class's mean is mostly noise, and is pulled toward the mean of all.
        trust = 1 / (1 + width * (noise["class sums"] / (counts * radius)) ** 2)
        means = trust[:, None] * (sums / counts[:, None] - mean)
        weight = _SCALE * (means - means.mean(dim=0)) @ inverse / len(counts)
        bias = -weight @ (mean + means.mean(dim=0)) * (1.0 if has_bias else 0.0)
        head = {"head.weight": weight.float() / math.sqrt(width), "head.bias": bias.float()}
        return replace(state, weights=state.weights | to_arrays(head))

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        """One step of Adam, which needs no knowledge of how many images there are."""
        gradient = total(update.extras for update in updates)["gradient"]
        beta1, beta2 = self.settings.momentum, self.settings.adam_beta2
        mean = beta1 * state.memory.get("mean", 0) + (1 - beta1) * gradient
        square = beta2 * state.memory.get("square", 0) + (1 - beta2) * gradient**2
        direction = mean / (1 - beta1**server.number) / np.sqrt(square / (1 - beta2**server.number))
        step = (self.settings.lr * direction).astype(np.float32)
        head = {"head.weight": step[:, :-1], "head.bias": step[:, -1]}
        weights = state.weights | {name: state.weights[name] - head[name] for name in head}
        return replace(state, weights=weights, memory={"mean": mean, "square": square})


def _shortened(rows: Tensor) -> Tensor:
    """Each row, scaled down to length 1 if it is longer."""
    shortened: Tensor = rows / rows.norm(dim=1, keepdim=True).clamp(min=1)
    return shortened
