"""What `calibrate` fits at a new site: a correction of the scores, a threshold and sets."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedcausal_app.common.arrays import Arrays


@dataclass(frozen=True)
class Refit:
    """New logits: `scale` × the log-probabilities, plus `weight` × the unit features, plus `bias`.

    It follows any method's head. Without a `weight`, it is a temperature and a bias. Findings each
    have a `scale` of their own, for their logit.
    """

    arrays: Arrays

    def __call__(self, logits: Tensor, features: Tensor) -> Tensor:
        """The corrected logits."""
        fitted = {
            name: torch.from_numpy(np.array(array, np.float32)).to(logits.device)
            for name, array in self.arrays.items()
        }
        scores = logits.float() if fitted["scale"].ndim else logits.float().log_softmax(dim=1)
        logits = fitted["scale"] * scores + fitted["bias"]
        if "weight" not in fitted:
            return logits
        return logits + normalize(features.float()) @ fitted["weight"].T


@dataclass(frozen=True)
class Decision:
    """How log-probabilities become a label, and a set of plausible classes."""

    positive: int | None = None  # the class that is chosen from its `threshold` up, and only then
    threshold: float = 0.0
    least_plausible: float | None = None  # a class joins the set from this log-probability up
    offsets: tuple[float, ...] = ()  # that the site's prevalence added, and that no decision counts
    thresholds: tuple[float, ...] = ()  # the log-probability from which each finding is present

    def evened(self, log_probabilities: Tensor) -> Tensor:
        """The log-probabilities as they would be among equally common classes."""
        if not self.offsets:
            return log_probabilities
        return (log_probabilities - log_probabilities.new_tensor(self.offsets)).log_softmax(dim=1)

    def labels(self, log_probabilities: Tensor) -> Tensor:
        """Each image's class, as its number, or else 1 or 0 for each of its findings."""
        if self.thresholds:
            return (log_probabilities >= log_probabilities.new_tensor(self.thresholds)).long()
        even = self.evened(log_probabilities)
        if self.positive is None:
            return even.argmax(dim=1)
        others = even.masked_fill(_is(self.positive, even), -torch.inf)
        is_positive = even[:, self.positive] >= self.threshold
        return others.argmax(dim=1).masked_fill(is_positive, self.positive)

    def sets(self, log_probabilities: Tensor) -> Tensor:
        """Whether each class is plausible, as (image, class). An image's label always is."""
        assert self.least_plausible is not None
        is_label = _is(self.labels(log_probabilities)[:, None], log_probabilities)
        return is_label | (self.evened(log_probabilities) >= self.least_plausible)


def _is(number: int | Tensor, scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1], device=scores.device) == number
