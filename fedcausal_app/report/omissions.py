"""What a figure leaves out because a deployed site hid its small counts."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Omission(NamedTuple):
    """Of all the `images` and their `errors`, those that a figure has."""

    images: int
    errors: int
    shown_images: int
    shown_errors: int

    @property
    def flatters(self) -> bool:
        """Whether the figure has a lower share of errors than the images have, or has nothing."""
        is_kinder = self.shown_errors * self.images < self.errors * self.shown_images
        return is_kinder or not self.shown_images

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
    """For the figures that count by class. `group` is one analysis of some images."""
    images = sum(group["counts"])
    return _omission(group, images, images - sum(group["hits"]))


def of_calibration(group: Mapping[str, Any]) -> Omission:
    counts, accuracies = (group["calibrated"][key] for key in ("count", "accuracy"))
    errors = sum(count * (1 - right) for count, right in zip(counts, accuracies, strict=True))
    return _omission(group, sum(counts), round(errors))


def _omission(group: Mapping[str, Any], images: int, errors: int) -> Omission:
    in_classes = sum(group["counts"]), sum(group["counts"]) - sum(group["hits"])
    all_images, all_errors = group.get("scored", in_classes)
    return Omission(all_images, all_errors, images, errors)
