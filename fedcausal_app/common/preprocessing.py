"""The image size, crop and normalisation that a backbone expects."""

from dataclasses import dataclass
from typing import Literal

LONGEST_CROPPED = 1.5  # the long side over the short. Beyond it, a square loses over a third

Fit = Literal["own", "auto", "crop", "squeeze", "pad"]


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `size / crop`, keep the central square, then normalise.

    Readers resize and crop, and hand on uint8 pixels. The model normalises, so that augmentation
    and counterfactuals work on plain colours in [0, 1] whatever the backbone.
    """

    size: int
    crop: float = 1.0
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    squeeze: bool = False  # make the image square by resizing, instead of cutting off its ends
    bgr: bool = False  # the network takes blue first; `mean` and `std` are in its order
    fit: Fit = "own"  # a run's setting, which overrides the backbone's own `crop` and `squeeze`

    def __post_init__(self) -> None:
        # JSON brings lists, and caches need a hashable key.
        object.__setattr__(self, "crop", float(self.crop))  # 1 and 1.0 would be two caches
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))

    def geometry(self, is_long: bool) -> tuple[bool, float]:
        """Whether a picture is squeezed, and the share of its side that is kept."""
        if self.fit in ("squeeze", "pad") or (self.fit == "auto" and is_long):
            return True, 1.0
        return self.squeeze and self.fit != "crop", self.crop
