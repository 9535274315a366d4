"""What a calibrated model holds beside its weights, and how that is put into words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat

from fedcausal_app.models.refit import Decision, Refit


class Gain(BaseModel, frozen=True, extra="forbid"):
    """Cross-validated balanced accuracy on a site's labels, and its change's 95% interval."""

    before: FiniteFloat
    after: FiniteFloat
    low: FiniteFloat
    high: FiniteFloat
    beats_guessing: bool  # afterwards

    def describe(self) -> str:
        """The change and what it shows, in words."""
        points = f"{100 * (self.after - self.before):+.0f} points"
        text = (
            f"Cross-validated balanced accuracy went from {self.before:.0%} to {self.after:.0%}: "
            f"{points}, with a 95% interval of {100 * self.low:+.0f} to {100 * self.high:+.0f}."
        )
        if self.high < 0:
            return f"{text} It got worse, so check the labels."
        return text if self.low > 0 else f"{text} That does not prove a gain."


class FindingFit(BaseModel, frozen=True, extra="forbid"):
    """One finding of a multi-label model that is calibrated to a site."""

    name: str
    labelled: int  # images of which it was known. With too few, it keeps the sources' fit
    threshold: FiniteFloat  # a calibrated log-probability
    threshold_set_on: int  # held-out positives. Without any, nothing is promised of it


class SiteSummary(BaseModel, frozen=True, extra="forbid"):
    """`site` in a calibrated model's `model.json`.

    Both limits are log-probabilities before `prevalence_offsets`, when all classes count the same.
    """

    images: int  # with a label
    unlabelled: int = 0
    fitted_on: int  # of those with a label
    shares: list[FiniteFloat] = []  # of the classes, if the site gave them
    gain: Gain | None = None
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
    findings: list[FindingFit] = []

    @property
    def is_calibrated(self) -> bool:
        """Whether anything said how the site's classes look or how common they are."""
        return bool(self.images or self.shares)

    def decision(self, classes: Sequence[str]) -> Decision:
        """The rule that gives labels and sets."""
        if self.findings:
            return Decision(thresholds=tuple(finding.threshold for finding in self.findings))
        positive = None if self.positive is None else classes.index(self.positive)
        return Decision(
            positive, self.threshold or 0.0, self.least_plausible, tuple(self.prevalence_offsets)
        )

    def sentences(self) -> Iterator[str]:
        """What was fitted, and what is promised."""
        counts = {"labelled": self.images, "unlabelled": self.unlabelled}
        images = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        if self.is_calibrated:
            yield f"It is calibrated to one site, on {images} images."
        else:
            yield (
                f"It knows one site's {images} images, and flags those unlike them. Its scores "
                "are not corrected: for that, give --shares, or labels from `fedcausal label`."
            )
        if self.findings:
            yield from self._promises()
        elif self.gain:
            yield self.gain.describe()
        elif self.is_calibrated and (self.shares or self.unlabelled):
            yield "Its gain is not known. That takes labels of two classes, from `fedcausal label`."
        if self.prevalence_offsets and np.ptp(self.prevalence_offsets):
            where = "the given shares say" if self.shares else "in the labelled images"
            yield (
                f"Its probabilities hold where the classes are as common as {where}. Its "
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

    def _promises(self) -> Iterator[str]:
        thresholds = (f"{each.name} {math.exp(each.threshold):.3g}" for each in self.findings)
        yield f"A finding is present from its own probability: {', '.join(thresholds)}."
        promised = [each.name for each in self.findings if each.threshold_set_on]
        if self.sensitivity and self.confidence:
            yield (
                f"With {100 * self.confidence:g}% confidence for each, that finds at least "
                f"{100 * self.sensitivity:g}% of this site's {', '.join(promised)}."
            )
            if others := [each.name for each in self.findings if not each.threshold_set_on]:
                yield f"Nothing is promised of {', '.join(others)}."


@dataclass(frozen=True)
class SiteFit:
    """All that `calibrate` adds to a model."""

    summary: SiteSummary
    refit: Refit
    references: NDArray[np.float32]  # sketches of the site's images, which `monitor` compares with
