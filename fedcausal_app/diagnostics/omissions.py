"""What a figure leaves out because a deployed site hid its small counts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedcausal_app.evaluation.runs import FinishedRun


class Omission(NamedTuple):
    """How many `images` and `errors` there were, and how many of them a figure shows."""

    images: int
    errors: int
    shown_images: int
    shown_errors: int

    @property
    def error_rate(self) -> float:
        """The share of errors among all images, shown or not."""
        return self.errors / max(self.images, 1)

    @property
    def flatters(self) -> bool:
        """Whether the figure shows a lower error rate than the true one, or shows nothing."""
        has_lower_rate = self.shown_errors * self.images < self.errors * self.shown_images
        return has_lower_rate or not self.shown_images

    @property
    def text(self) -> str:
        """What is left out, to follow "leaves out". Empty if nothing is."""
        if self.shown_images >= self.images:
            return ""
        return (
            f"{self.images - self.shown_images:,} of the {self.images:,} images, with "
            f"{self.errors - self.shown_errors:,} of the {self.errors:,} errors"
        )


def by_class(group: Mapping[str, Any]) -> Omission:
    """What the figures that count by class leave out. `group` is the analysis of some images."""
    (all_images, all_errors), images = group["scored"], sum(group["counts"])
    return Omission(all_images, all_errors, images, images - sum(group["hits"]))


def of_calibration(group: Mapping[str, Any]) -> Omission:
    """What the reliability diagram leaves out."""
    counts, accuracies = group["calibrated"]["count"], group["calibrated"]["accuracy"]
    errors = sum(count * (1 - right) for count, right in zip(counts, accuracies, strict=True))
    return by_class(group)._replace(shown_images=sum(counts), shown_errors=round(errors))


def hidden_errors(runs: Sequence[FinishedRun]) -> int:
    """How many errors on the runs' headline tests are in classes that a site hid."""
    omissions = [by_class(group) for run in runs for group in run.headline_analyses]
    return sum(omission.errors - omission.shown_errors for omission in omissions)
