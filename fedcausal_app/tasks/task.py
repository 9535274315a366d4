"""`Task`, the interface of a kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.evaluation.intervals import Answers
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.settings.listing import TaskName, task_name


class Problem(NamedTuple):
    """A choice of one among `classes`, for those `rows` of a batch whose answer is known."""

    rows: Tensor | slice
    labels: Tensor  # of those rows
    classes: int


class Task(BaseModel, ABC, frozen=True):
    """What a model's outputs mean. A method finds its own as `local.model.task`.

    Logits are (example, class). `labels` have one entry for each example, in the form that the task
    defines, and `decide` answers in that form. `ModelSpec.task` names it in `model.json`.
    """

    is_multi_label: ClassVar[bool]
    has_cases: bool = False  # an example is then a case of several images

    @property
    def name(self) -> TaskName:
        """Its value of the setting `task`."""
        return task_name(self.is_multi_label, self.has_cases)

    def at_site(self, labels: Indices) -> Self:
        """The task as a site with these training labels learns it."""
        return self

    @abstractmethod
    def targets(self, labels: Tensor, classes: int) -> Tensor:
        """The probabilities that a perfect model would give, as (example, class). 0 if unknown."""

    @abstractmethod
    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """The mean loss of a batch, with this much label `smoothing`."""

    @abstractmethod
    def problems(self, labels: Tensor, classes: int) -> list[Problem]:
        """The single-label problems that make up the task, for code that knows only those."""

    @abstractmethod
    def problem_sizes(self, classes: int) -> list[int]:
        """The number of classes in each of the `problems`."""

    @abstractmethod
    def split_logits(self, logits: Tensor) -> list[Tensor]:
        """Each problem's logits, as (example, its class)."""

    @abstractmethod
    def join_heads(self, heads: Sequence[Tensor]) -> Tensor:
        """The linear head with a row for each class, from each problem's own."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Each class's probability, as (example, class)."""

    @abstractmethod
    def log_probabilities(self, logits: Tensor) -> Tensor:
        """The logarithm of `probabilities`, without its underflow."""

    @abstractmethod
    def logits(self, log_probabilities: Tensor) -> Tensor:
        """Logits that give these `log_probabilities`."""

    @abstractmethod
    def decide(self, log_probabilities: Tensor) -> Tensor:
        """The labels that a model predicts before any calibration."""

    @abstractmethod
    def answers(self, log_probabilities: NDArray[Any], split: Split) -> Answers:
        """Which of a model's answers are right."""

    @abstractmethod
    def test_scores(
        self, log_probabilities: NDArray[Any], split: Split, classes: Sequence[str], least: int
    ) -> Metrics:
        """A test's metrics by name. No class's own describes fewer than `least` examples."""

    @abstractmethod
    def validation_scores(
        self, log_probabilities: NDArray[Any], split: Split, by: str, least: int
    ) -> Metrics:
        """A source's metrics, which include `by`. None describes fewer than `least` examples."""
