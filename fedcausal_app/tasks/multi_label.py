"""Several findings for each example."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from fedcausal_app.datasets.splits.partitions import HALF_WEIGHT
from fedcausal_app.datasets.types import UNKNOWN, Indices, Split
from fedcausal_app.evaluation import multi_label as scoring
from fedcausal_app.evaluation.intervals import Answers
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.tasks.task import Problem, Task


class MultiLabel(Task, frozen=True):
    """An example's label has 1, 0 or `UNKNOWN` for each finding, and so has a batch's row.

    A finding's presence and its absence count equally, however rare either is. So a logit of 0 is
    the threshold at every site, until calibration adds the prevalence.
    """

    is_multi_label: ClassVar[bool] = True
    kind: Literal["multi-label"] = "multi-label"
    # In the loss, of each finding's absence and presence.
    weights: tuple[tuple[float, float], ...] = Field(default=(), exclude=True)

    def at_site(self, labels: Indices) -> Self:
        weights = len(labels) / 2 / (scoring.sides_of(labels) + HALF_WEIGHT)
        return self.model_copy(update={"weights": tuple(map(tuple, weights.tolist()))})

    def targets(self, labels: Tensor, classes: int) -> Tensor:
        return (labels == 1).float()

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        weights = (labels != UNKNOWN).float()
        if self.weights:
            absent, present = weights.new_tensor(self.weights).T
            weights *= torch.where(labels == 1, present, absent)
        targets = (labels == 1) * (1 - smoothing) + smoothing / 2
        return binary_cross_entropy_with_logits(logits.float(), targets, weights)

    def problems(self, labels: Tensor, classes: int) -> list[Problem]:
        return [Problem(column != UNKNOWN, column[column != UNKNOWN], 2) for column in labels.T]

    def problem_sizes(self, classes: int) -> list[int]:
        return [2] * classes

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return [torch.stack([-column, column], dim=1) / 2 for column in logits.T]

    def join_heads(self, heads: Sequence[Tensor]) -> Tensor:
        return torch.stack([present - absent for absent, present in heads])

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return -softplus(-logits)

    def logits(self, log_probabilities: Tensor) -> Tensor:
        return log_probabilities - (-log_probabilities.expm1()).clamp(min=1e-38).log()

    def decide(self, log_probabilities: Tensor) -> Tensor:
        return (log_probabilities >= scoring.EVEN).long()

    def answers(self, log_probabilities: NDArray[Any], split: Split) -> Answers:
        decided = self.decide(torch.from_numpy(log_probabilities)).numpy()
        return scoring.answers_of(decided, split.labels, split.unit_numbers)

    def test_scores(
        self, log_probabilities: NDArray[Any], split: Split, classes: Sequence[str], least: int
    ) -> Metrics:
        units = split.unit_numbers
        return scoring.score_test(log_probabilities, split.labels, units, classes, least)

    def validation_scores(
        self, log_probabilities: NDArray[Any], split: Split, by: str, least: int
    ) -> Metrics:
        return scoring.score_validation(log_probabilities, split.labels, split.unit_numbers, least)
