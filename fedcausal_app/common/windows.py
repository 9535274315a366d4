"""The window of images deeper than 8 bits: which value is black, and which is white."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

Window = tuple[float, float]

_FEWEST_TO_TRIM = 10  # images
_ALIKE = 0.1  # of a window's width


class Scale(NamedTuple):
    """The values that one site's deep images span."""

    low: float
    high: float
    dimmest: float  # the brightest value of a dim image: what still counts as this scale

    @property
    def window(self) -> Window:
        """Its black and its white."""
        return self.low, self.high

    @property
    def width(self) -> float:
        """From black to white."""
        return self.high - self.low

    def holds(self, other: "Scale") -> bool:
        """Whether images of the other scale could be of this one, neither clipped nor too dark."""
        slack = _ALIKE * self.width
        darkest = self.dimmest - max((self.dimmest - self.low) / 2, slack / 4)
        return other.low >= self.low - slack and darkest <= other.high <= self.high + slack

    def ruins(self, limits: Window) -> bool:
        """Whether an image with these limits is far too bright or too dark for this scale."""
        low, high = limits
        is_clipped = low < self.low - self.width or high > self.high + self.width
        is_dark = high - self.low < (self.dimmest - self.low) / 4
        return high > low and (is_clipped or is_dark)

    def rounded(self) -> "Scale":
        """To within a 32nd of its width, so that it holds no single image's value."""
        step = 2.0 ** math.floor(math.log2(self.width / 16))
        return Scale(*(step * round(value / step) for value in self))

    def distance(self, other: "Scale") -> float:
        """How far apart the two windows' ends lie, as a share of the wider one."""
        apart = max(abs(self.low - other.low), abs(self.high - other.high))
        return apart / max(self.width, other.width)


def measure_scale(limits: Sequence[Window]) -> Scale:
    """One scale for images with these darkest and brightest values. Outliers are trimmed."""
    lows, highs = np.sort(np.array(limits), axis=0).T
    trimmed = -(-len(limits) // 100) if len(limits) >= _FEWEST_TO_TRIM else 0
    low, high = lows[trimmed], highs[-1 - trimmed]
    width = high - low
    low, high = lows[lows >= low - width][0], highs[highs <= high + width][-1]
    if high <= low:  # blank images
        low, high = min(low, 0), max(high, 1)
    return Scale(float(low), float(high), float(highs[trimmed]))


def choose_scale(measured: Scale, known: Iterable[Scale]) -> Scale:
    """For new images: the nearest of the training sites' scales that holds them, or their own.

    A few images, or those of one class, span only part of their scanner's scale. Stretched to
    their own limits, they would lose the brightness that the model learnt from.
    """
    return min(
        (scale for scale in known if scale.holds(measured)), key=measured.distance, default=measured
    )


def nearest_scale(limits: Window, known: Sequence[Scale]) -> Scale:
    """For one image: the nearest of the scales that hold it, or else the nearest of all."""
    measured = Scale(*limits, limits[1])
    return min(known, key=lambda scale: (not scale.holds(measured), scale.distance(measured)))


def distinct_scales(scales: Iterable[Scale]) -> tuple[Scale, ...]:
    """The scales, with those that are nearly the same joined into one."""
    joined: list[Scale] = []
    for scale in sorted(scales):
        alike = [other for other in joined if other.distance(scale) <= _ALIKE]
        lows, highs, dimmest = zip(scale, *alike, strict=True)
        joined = [other for other in joined if other not in alike]
        joined.append(Scale(min(lows), max(highs), min(dimmest)))
    return tuple(joined)


def spell_window(window: Window) -> str:
    """A window as the setting takes it."""
    return ",".join(
        np.format_float_positional(end, 6, fractional=False, trim="-") for end in window
    )


def describe_differences(scales: dict[str, Scale]) -> str | None:
    """The fault, if the named sites read their deep images on different scales."""
    if len(distinct_scales(scales.values())) < 2:
        return None
    each = "; ".join(f"{name} {spell_window(s.window)}" for name, s in [*scales.items()][:8])
    whole = min(s.low for s in scales.values()), max(s.high for s in scales.values())
    return (
        f"The sites' high-bit-depth images have different windows ({each}). If a value means the "
        f"same at all of them, set window={spell_window(whole)}. If their scanners' scales differ, "
        "set window=each."
    )
