"""The one local training loop, and the `LocalRound` that it gives to methods."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcausal_app.clients.augment import augmented
from fedcausal_app.clients.encoding import SiteEncoder
from fedcausal_app.common.hardware import autocast
from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.datasets.cache.case_features import CaseFeatures
from fedcausal_app.datasets.splits.partitions import balanced_sample, cell_weights
from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.methods.configurable import call_hook
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.models.classifier import Classifier, to_device, to_inputs
from fedcausal_app.models.frozen import chunk_size
from fedcausal_app.models.views import Views
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import TrainingSettings

_MOST_OF_A_CASE = 512  # images, in a step of training


@dataclass
class SiteRound:
    """Implements `methods.rounds.LocalRound`, which documents it."""

    settings: Settings
    site: str
    number: int
    classes: list[str]
    device: torch.device
    precision: str
    splits: dict[str, Split]
    model: Classifier
    broadcast: dict[str, Tensor]
    private: dict[str, Tensor]
    views: Views
    domain: str = ""
    resident: Tensor | None = None  # the training inputs, where they stay on the device
    encoder: SiteEncoder | None = None  # the pretrained one, where `splits` hold pixels
    text_precision: str = "fp32"
    least_images: int = 1  # that a sum may describe
    # The micro-batch at hand: its share of the batch, and whether it completes it.
    share: float = 1.0
    is_last: bool = True
    _sums: dict[torch.optim.Optimizer, dict[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def examples(self) -> int:
        return len(self.splits["train"])

    def seed(self, purpose: str) -> int:
        """A seed that belongs to this run, site, round and purpose."""
        return derive_seed(self.settings.seed, self.site, self.number, purpose)

    def random(self, purpose: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.seed(purpose))

    def batch(self, split: str, positions: Indices | slice) -> tuple[Tensor, Tensor]:
        """The inputs and labels at these positions of a split, on the device."""
        images = self.splits[split]
        labels = to_device(images.labels[positions], self.device)
        if self.resident is not None and split == "train" and not isinstance(positions, slice):
            return to_inputs(self.resident[to_device(positions, self.device)], self.device), labels
        return to_inputs(images.inputs(positions), self.device), labels

    def training_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The round's shuffled and augmented batches."""
        settings = self.settings
        changes, order = self.random("augment"), np.random.default_rng(self.seed("batches"))
        split = self.splits["train"]
        is_balanced = settings.balance == "cells" and not split.is_multi_label  # its loss does that
        chances = cell_weights(split.labels) if is_balanced else None
        for positions in plan_batches(self.examples, settings, order, chances):
            if isinstance(split.store, CaseFeatures):
                cases = split.store.sample(split.rows[positions], _MOST_OF_A_CASE, order)
                yield to_device(cases, self.device), to_device(split.labels[positions], self.device)
            else:
                images, labels = self.batch("train", positions)
                yield augmented(images, settings, changes), labels

    def batches(self, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        size = self.splits[split].at_once(self.settings.micro_batch or self.settings.batch_size)
        for start in range(0, len(self.splits[split]), size):
            yield self.batch(split, slice(start, start + size))

    def chunks(self, split: str) -> Iterator[NDArray[Any]]:
        """A split's inputs, in pieces of a size that suits inference."""
        return self.splits[split].chunks(chunk_size(self.model.backbone, self.settings.micro_batch))

    @torch.no_grad()
    def features(self, split: str, view: int = 0) -> tuple[Tensor, Tensor]:
        backbone, views = self.model.backbone.eval(), self.views
        labels = to_device(self.splits[split].labels, self.device)
        changes = (parameter for parameter in backbone.parameters() if parameter.requires_grad)
        if self.encoder and not any(map(Tensor.any, changes)):  # it is still as pretrained
            cached = self.encoder.features(self.site, self.splits[split], view, views)
            return to_device(cached, self.device), labels
        with self.autocast():
            batches = (to_inputs(chunk, self.device) for chunk in self.chunks(split))
            parts = [backbone.view(x, view, views.texture, views.mix) for x in batches]
        return torch.cat(parts).float(), labels

    def sample(self, most: int) -> Self:
        splits = {
            name: balanced_sample(split, most, self.least_images)
            for name, split in self.splits.items()
        }
        return replace(self, splits=splits, resident=None)

    def minority(self, split: str) -> NDArray[np.bool_] | None:
        return self.splits[split].minority

    def train(self, method: FedAvg) -> dict[str, float]:
        return train(method, self)

    def optimizer(
        self, parameters: Iterable[Tensor], lr: float | None = None
    ) -> torch.optim.Optimizer:
        settings = self.settings
        lr = (settings.lr if lr is None else lr) * schedule(settings, self.number)
        groups = [{"params": list(parameters)}]  # unlike a plain list, a group may be empty
        if settings.optimizer == "sgd":
            return torch.optim.SGD(
                groups, lr, settings.momentum, weight_decay=settings.weight_decay
            )
        return torch.optim.Adam(
            groups,
            lr,
            betas=(settings.momentum, settings.adam_beta2),
            weight_decay=settings.weight_decay,
            fused=self.device.type in ("cpu", "cuda"),
        )

    def autocast(self) -> AbstractContextManager[object]:
        return autocast(self.device, self.precision)

    def text_autocast(self) -> AbstractContextManager[object]:
        return autocast(self.device, self.text_precision)

    @cached_property
    def _scaler(self) -> torch.GradScaler:
        # A round is too short for the default scale to come down from its first overflows.
        return torch.GradScaler(self.device.type, 256.0, enabled=self.precision == "fp16")

    def descend(
        self,
        loss: Tensor,
        optimizer: torch.optim.Optimizer,
        correct: Callable[[], None] | None = None,
    ) -> None:
        optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(optimizer)
        if correct:
            correct()
        if self.share < 1:
            self._accumulate(optimizer)
        if self.is_last:
            self._scaler.step(optimizer)
        self._scaler.update()

    def _accumulate(self, optimizer: torch.optim.Optimizer) -> None:
        """Sum for each optimiser apart, since two of them may share a parameter."""
        sums = self._sums.setdefault(optimizer, {})
        for parameter in (
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ):
            if (gradient := parameter.grad) is not None:
                if self.precision == "fp16":  # an overflow then costs only this micro-batch
                    gradient = gradient.nan_to_num(0, 0, 0)
                sums[parameter] = self.share * gradient + sums.get(parameter, 0)
        if self.is_last:
            for parameter, gradient in self._sums.pop(optimizer).items():
                parameter.grad = gradient


def schedule(settings: TrainingSettings, number: int) -> float:
    """The share of the learning rate that a round uses."""
    if settings.lr_schedule == "constant":
        return 1.0
    done = max(number - 1, 0)  # a trial before the first round has that round's rate
    return (1 + math.cos(math.pi * done / settings.rounds)) / 2


def plan_batches(
    count: int,
    settings: TrainingSettings,
    rng: np.random.Generator,
    chances: NDArray[np.float64] | None = None,
) -> Iterator[Indices]:
    """The positions in each of a round's batches, reshuffled for every pass.

    With `chances`, a pass has each image in proportion to them: some twice, some not at all.
    """

    def shuffled() -> Indices:
        if chances is None:
            return rng.permutation(count)
        order = rng.permutation(count)
        ends = chances[order].cumsum()
        steps = (rng.random() + np.arange(count)) / count * ends[-1]  # systematic sampling
        return rng.permutation(order[np.searchsorted(ends, steps)])

    size = min(settings.batch_size, count)
    if settings.local_steps:
        per_pass = count // size
        for step in range(settings.local_steps):
            if step % per_pass == 0:
                order = shuffled()
            yield order[step % per_pass * size :][:size]
    else:
        for _ in range(settings.local_epochs or 1):
            # Near-equal batches, because a last batch of one image upsets batch norm.
            yield from np.array_split(shuffled(), math.ceil(count / size))


def train(method: FedAvg, local: SiteRound) -> dict[str, float]:
    """Run a round's steps, and return the mean of each scalar that they logged."""
    method.start(local)
    if not method.takes_steps:
        return {}
    logged: dict[str, list[Tensor]] = {}
    mode = None
    # Under differential privacy, running statistics would leave outside the budget.
    has_statistics = local.settings.batch_norm == "batch" and not local.settings.dp
    for images, labels in local.training_batches():
        count = math.ceil(len(labels) / (local.settings.micro_batch or len(labels)))
        pieces = zip(images.tensor_split(count), labels.tensor_split(count), strict=True)
        for number, (some_images, some_labels) in enumerate(pieces, 1):
            local.share, local.is_last = len(some_labels) / len(labels), number == count
            wanted = has_statistics and len(some_labels) > 1
            # Setting it costs as much as a small head's step.
            if not (mode == wanted and local.model.training and local.model.backbone.training):
                _set_training_mode(local.model, mode := wanted)
            for name, value in call_hook(method.step, local, some_images, some_labels).items():
                logged.setdefault(name, []).append(value.detach().float())
    local.share = 1.0
    return {name: torch.stack(values).mean().item() for name, values in logged.items()}


def _set_training_mode(model: nn.Module, has_statistics: bool) -> None:
    """Without batch statistics, which one image does not have, batch norm uses the running ones."""
    model.train()
    if not has_statistics:
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
