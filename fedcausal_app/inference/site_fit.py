"""What a calibrated model holds beside its weights, and how that is put into words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat

from fedcausal_app.models.refit import Decision, Refit


class SiteSummary(BaseModel, frozen=True, extra="forbid"):
    """`site` in a calibrated model's `model.json`.

    Both limits are log-probabilities before `prevalence_offsets`, when all classes count the same.
    """

    images: int
    fitted_on: int
    has_head: bool
    positive: str | None
    sensitivity: FiniteFloat | None
    confidence: FiniteFloat | None
    threshold: FiniteFloat | None
    threshold_set_on: int
    coverage: FiniteFloat | None
    least_plausible: FiniteFloat | None
    sets_sized_on: int
    prevalence_offsets: list[FiniteFloat] = []

    def decision(self, classes: Sequence[str]) -> Decision:
        """The rule that gives labels and sets."""
        positive = None if self.positive is None else classes.index(self.positive)
        return Decision(
            positive, self.threshold or 0.0, self.least_plausible, tuple(self.prevalence_offsets)
        )

    def sentences(self) -> Iterator[str]:
        """What was fitted, and what is promised."""
        yield f"It is calibrated to one site, on {self.images:,} labelled images."
        if self.fitted_on:
            what = "head, bias and temperature" if self.has_head else "bias and temperature"
            why = "" if self.has_head else " Cross-validation showed no gain from a new head."
            yield f"{self.fitted_on:,} of them refitted its {what}.{why}"
        if any(self.prevalence_offsets):
            yield (
                "Its probabilities hold where the classes are as common as in those images. Its "
                "label treats all classes evenly, so a rare one can be the label without being "
                "the likeliest."
            )
        if self.sensitivity and self.confidence and self.threshold is not None:
            yield (
                f"It answers {self.positive} if that would have a probability of "
                f"{math.exp(self.threshold):.3g} or more among equally common classes. "
                f"With {100 * self.confidence:g}% confidence, that finds at least "
                f"{100 * self.sensitivity:g}% of this site's. {self.threshold_set_on:,} held-out "
                "positives set the threshold."
            )
        if self.coverage:
            yield (
                f"On average, at least {100 * self.coverage:g}% of its sets hold the true class at "
                f"this site. {self.sets_sized_on:,} held-out images sized them."
            )


@dataclass(frozen=True)
class SiteFit:
    """All that `calibrate` adds to a model."""

    summary: SiteSummary
    refit: Refit
    references: NDArray[np.float32]  # sketches of the site's images, which `monitor` compares with
