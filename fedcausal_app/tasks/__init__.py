"""All that depends on the kind of label: targets, loss, probabilities, decision and scores."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedcausal_app.datasets.types import Split
from fedcausal_app.evaluation.metrics import Metrics, auc, score_split, score_validation


class Task(BaseModel, ABC, frozen=True):
    """What a model's outputs mean. A method finds its own as `local.model.task`.

    Logits are (example, class). `labels` have one entry for each example, in the form that the task
    defines, and `decide` answers in that form. `ModelSpec.task` names it in `model.json`.
    """

    @abstractmethod
    def targets(self, labels: Tensor, classes: int) -> Tensor:
        """The probabilities that a perfect model would give, as (example, class)."""

    @abstractmethod
    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """The mean loss of a batch, with this much label `smoothing`."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Each class's probability, as (example, class)."""

    @abstractmethod
    def log_probabilities(self, logits: Tensor) -> Tensor:
        """The logarithm of `probabilities`, without its underflow."""

    @abstractmethod
    def decide(self, log_probabilities: Tensor) -> Tensor:
        """The labels that a model predicts, unless a site has calibrated a rule of its own."""

    @abstractmethod
    def test_scores(self, log_probabilities: NDArray[Any], split: Split) -> Metrics:
        """A test's metrics by name, such as `accuracy`."""

    @abstractmethod
    def validation_scores(
        self, log_probabilities: NDArray[Any], split: Split, by: str, least_images: int
    ) -> Metrics:
        """A source's metrics, which include `by`. None describes fewer than `least_images`."""


class SingleLabel(Task, frozen=True):
    """Each image has one class, and its label is that class's index."""

    kind: Literal["single-label"] = "single-label"

    def targets(self, labels: Tensor, classes: int) -> Tensor:
        return one_hot(labels, classes).float()

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        return cross_entropy(logits, labels, label_smoothing=smoothing)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=-1)

    def decide(self, log_probabilities: Tensor) -> Tensor:
        return log_probabilities.argmax(dim=-1)

    def test_scores(self, log_probabilities: NDArray[Any], split: Split) -> Metrics:
        area = auc(log_probabilities, split.labels)
        return score_split(log_probabilities, split) | {"auc": area}

    def validation_scores(
        self, log_probabilities: NDArray[Any], split: Split, by: str, least_images: int
    ) -> Metrics:
        return score_validation(log_probabilities, split, by, least_images)
