"""The run's privacy budget, and what has been drawn from it.

Every release is a Gaussian mechanism on all the data. Together, releases with noise multipliers z
are exactly one Gaussian mechanism with 1/z² summed, also when each z is chosen as the run goes
(Smith and Thakurta, 2022). The accountant converts between that and (ε, δ).
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import Privacy
from fedcausal_app.stored.files import damaged, read_json, write_json

LEDGER = "privacy.json"
_TOLERANCE = 1e-9  # of a budget, for rounding
# Sites, or images of a class, for each unit of noise. docs/results.md has the scores around it.
_LEAST_SIGNAL = 10


def whole_multiplier(dp: Privacy) -> float:
    """The noise, in sensitivities, of one release that spends the whole budget."""
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(dp.epsilon, dp.delta)) * (1 + _TOLERANCE)


def epsilon_of(multipliers: Iterable[float], delta: float) -> float:
    """The ε at `delta` of all the releases with these noise multipliers together."""
    from dp_accounting import get_epsilon_gaussian

    precision = sum(multiplier**-2 for multiplier in multipliers)
    return float(get_epsilon_gaussian(precision**-0.5, delta)) if precision else 0.0


def check_outweighs_noise(dp: Privacy, count: float) -> None:
    """Refuse a run whose noise would drown this many sites, or images of a class."""
    needed = math.ceil(_LEAST_SIGNAL * whole_multiplier(dp))
    if count < needed:
        is_site = dp.unit == "site"
        fix = "Protect each image, with frozen=true and dp.unit=image" if is_site else "Add images"
        raise InputError(
            f"With dp.epsilon={dp.epsilon:g} the model would only guess. The noise takes "
            f"{needed:,} {'sites' if is_site else 'images of each class'} or more to outweigh, and "
            f"the run has {count:,.0f}. {fix}, or raise 'dp.epsilon'. No budget was spent."
        )


class Budget:
    """A run's (ε, δ), which hands out noise multipliers until it is spent."""

    def __init__(self, dp: Privacy) -> None:
        self._dp = dp
        self._ledger: Path | None = None
        # Each one's multiplier, and the least part of it that hides a site from the server.
        self.releases: list[tuple[float, float]] = []

    def keep_in(self, ledger: Path, must_exist: bool = False) -> None:
        """Take up what this file has recorded, and record in it from now on."""
        if must_exist or ledger.exists():
            stored = read_json(ledger)
            try:
                self.releases = [
                    (float(total), float(hiding)) for total, hiding in stored["releases"]
                ]
                if not all(0 < hiding <= total < math.inf for total, hiding in self.releases):
                    raise ValueError("a multiplier is out of range")
            except (KeyError, TypeError, ValueError) as error:
                raise damaged(ledger, error) from error
        self._ledger = ledger

    @property
    def left(self) -> float:
        """What is not yet spent, as a share of the whole budget."""
        whole = whole_multiplier(self._dp)
        left = 1 - sum((whole / multiplier) ** 2 for multiplier, _ in self.releases)
        return left if left > _TOLERANCE else 0.0

    def draw(self, fraction: float, hidden: float) -> float:
        """Spend this fraction of what is left, and return the release's noise multiplier.

        `hidden` is the least share of the noise's variance that the server sees a site under.
        """
        if not self.left:
            raise InputError(
                "The privacy budget went on answers that were lost. The run cannot go on."
            )
        multiplier = whole_multiplier(self._dp) / math.sqrt(fraction * self.left)
        self.releases.append((multiplier, multiplier * math.sqrt(hidden)))
        self.save()  # before the request leaves, so that a lost round is paid for
        return multiplier

    def save(self) -> None:
        """Write the releases to the ledger, if there is one."""
        if self._ledger:
            write_json(self._ledger, {"releases": self.releases})

    def summary(self) -> dict[str, Any]:
        """What was spent, as `result.json` has it under `privacy`."""
        dp, multipliers = self._dp, [multiplier for multiplier, _ in self.releases]
        return {
            "epsilon": epsilon_of(multipliers, dp.delta),
            "delta": dp.delta,
            "unit": dp.unit,
            "budget": dp.epsilon,
            "clip": dp.clip,
            "epsilon_at_server": epsilon_of((hiding for _, hiding in self.releases), dp.delta),
            "noise_multipliers": multipliers,
        }
