"""What a user asks of `calibrate`."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from fedcausal_app.common.names import name_key
from fedcausal_app.errors import unknown
from fedcausal_app.settings.schema import Options


class Goals(Options):
    """What the calibrated model is to promise."""

    positive: str | None = None
    sensitivity: float | None = Field(None, gt=0, lt=1)
    confidence: float = Field(0.95, gt=0, lt=1)
    coverage: float | None = Field(None, gt=0, lt=1)
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if (self.positive is None) != (self.sensitivity is None):
            raise ValueError("Give --positive CLASS and --sensitivity together, or neither")
        return self

    def positive_among(self, classes: Sequence[str]) -> int | None:
        """The number of the positive class."""
        if self.positive is None:
            return None
        keys = list(map(name_key, classes))
        if name_key(self.positive) not in keys:
            raise unknown("class", self.positive, classes)
        return keys.index(name_key(self.positive))
