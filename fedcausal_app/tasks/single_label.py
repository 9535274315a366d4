"""One class for each example."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedcausal_app.datasets.types import Split
from fedcausal_app.evaluation.intervals import Answers
from fedcausal_app.evaluation.metrics import Metrics, auc, score_split, score_validation
from fedcausal_app.tasks.task import Problem, Task


class SingleLabel(Task, frozen=True):
    """An example's label is its class's index."""

    is_multi_label: ClassVar[bool] = False
    kind: Literal["single-label"] = "single-label"

    def targets(self, labels: Tensor, classes: int) -> Tensor:
        return one_hot(labels, classes).float()

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        return cross_entropy(logits, labels, label_smoothing=smoothing)

    def problems(self, labels: Tensor, classes: int) -> list[Problem]:
        return [Problem(slice(None), labels, classes)]

    def problem_sizes(self, classes: int) -> list[int]:
        return [classes]

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return [logits]

    def join_heads(self, heads: Sequence[Tensor]) -> Tensor:
        return heads[0]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=-1)

    def logits(self, log_probabilities: Tensor) -> Tensor:
        return log_probabilities

    def decide(self, log_probabilities: Tensor) -> Tensor:
        return log_probabilities.argmax(dim=-1)

    def answers(self, log_probabilities: NDArray[Any], split: Split) -> Answers:
        return Answers.of(split, log_probabilities)

    def test_scores(
        self, log_probabilities: NDArray[Any], split: Split, classes: Sequence[str], least: int
    ) -> Metrics:
        area = auc(log_probabilities, split.labels)
        return score_split(log_probabilities, split) | {"auc": area}

    def validation_scores(
        self, log_probabilities: NDArray[Any], split: Split, by: str, least: int
    ) -> Metrics:
        return score_validation(log_probabilities, split, by, least)
