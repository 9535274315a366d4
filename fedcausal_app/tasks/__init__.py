"""All that depends on the kind of label: targets, loss, probabilities, decision and scores."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedcausal_app.evaluation.metrics import Metrics, score


class Task(BaseModel, ABC, frozen=True):
    """What a model's outputs mean. A method finds its own as `local.model.task`.

    Logits are (example, class). `labels` have one entry for each example, in the form that the task
    defines, and `decide` answers in that form. A subclass's fields are stored in `model.json`.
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
    def scores(self, log_probabilities: NDArray[Any], labels: NDArray[Any]) -> Metrics:
        """The metrics of these predictions by name, such as `accuracy`."""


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

    def scores(self, log_probabilities: NDArray[Any], labels: NDArray[Any]) -> Metrics:
        return score(log_probabilities, labels)
