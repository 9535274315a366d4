"""The server's part of the analyses: it calibrates the kept model, and writes `analysis.json`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fedcausal_app.arrays import Arrays, join, select, total
from fedcausal_app.diagnostics import reductions
from fedcausal_app.diagnostics.examination import LATENTS
from fedcausal_app.diagnostics.sums import TEMPERATURES
from fedcausal_app.errors import one_line
from fedcausal_app.hardware import using_threads
from fedcausal_app.methods.closed_form import solve
from fedcausal_app.methods.symmetric import unfold
from fedcausal_app.models.calibration import NO_UNFAMILIAR_FLAG, Calibration

# Asks these sources for their sums, given what is fitted so far and each source's group.
Ask = Callable[[list[str], Arrays, dict[str, int]], dict[str, Arrays]]

_MOST_SOURCES = 64
_LEAST_TO_FIT = 10  # images
_PROBE_PENALTY = 0.1
_TOO_FEW = (
    "the sources have too few validation images, and deployed sites use only classes with five. "
    "Add images, or raise 'validation-share'"
)


class Analysis:
    def __init__(
        self, domains: dict[str, str], ask: Ask | None, is_pooled: bool, threads: int | None
    ) -> None:
        """`domains` has each source's. There is no `ask` where sources may send no sums.

        With `is_pooled`, each source's answer is the mean of all.
        """
        self._domains, self._ask, self._is_pooled, self._threads = domains, ask, is_pooled, threads
        self._masks: dict[str, Any] = {}
        self.calibration = Calibration()
        self.found: dict[str, Any] = {"temperature": None, "validation": None, "tests": {}}
        self.warnings: list[str] = []
        self.skipped: list[str] = []  # what the model goes without, and why

    def of_sources(self) -> None:
        """Calibrate the model, and fit its flag for unfamiliar images."""
        why = "under differential privacy the sources send nothing to fit that to"
        if self._ask:
            why = self._fit_to_sources(self._ask)
        if self.found["temperature"] is None:
            self.skipped.append(f"The model's confidence is not calibrated: {why}.")
        if not self.calibration.familiar:
            self.skipped.append(f"{NO_UNFAMILIAR_FLAG}: {why}.")

    def _fit_to_sources(self, ask: Ask) -> str:
        """Returns the reason for whatever it could not fit."""
        sources = list(self._domains)
        by_site = ask(sources[:: -(-len(sources) // _MOST_SOURCES)], {}, {})
        with self._optional("The model is not calibrated"):
            sums = total(by_site.values())
            if reductions.calibrated_images(sums) < _LEAST_TO_FIT:
                return _TOO_FEW
            best, raw = reductions.best_temperature(sums), int(np.argmin(abs(TEMPERATURES - 1)))
            self.found["validation"] = reductions.summarise(sums, raw, best)
            self.found["temperature"] = float(TEMPERATURES[best])
            self.calibration = Calibration(self.found["temperature"])
            if not self._is_pooled:
                self._masks |= {site: one["mask"] for site, one in by_site.items() if "mask" in one}
        fits = {site: select(one, "fit") for site, one in by_site.items()}
        if sum(one["unit/counts"].sum() for one in fits.values() if one) >= _LEAST_TO_FIT:
            self._fit_and_judge(fits, ask)
        if self.warnings or not fits:
            return "the sources' sums were missing or unusable"
        return _TOO_FEW if any(fits.values()) else "it has too many classes and features"

    def of_targets(self, tests: dict[str, Arrays]) -> None:
        """Reduce each test's sums, which were made at temperatures of 1 and the model's."""
        for name, sums in tests.items():
            with self._optional(f"Test {name!r} is not analysed"):
                self.found["tests"][name] = reductions.summarise(sums, 0, 1)
                self._masks |= {name: sums["mask"]} if "mask" in sums else {}
        with self._optional("The masks are not compared"):
            if len(self._masks) > 1:
                cosines = reductions.overlap(np.stack(list(self._masks.values())))
                self.found["overlap"] = {"names": list(self._masks), "cosines": cosines.tolist()}

    def _fit_and_judge(self, fits: dict[str, Arrays], ask: Ask) -> None:
        domains = sorted({self._domains[site] for site in fits})
        groups = {site: domains.index(self._domains[site]) for site in fits}
        if len(domains) == 1:
            groups = {site: number for number, site in enumerate(fits)}
        pooled, fitted = total(fits.values()), {}
        with self._optional("Unfamiliar images are not flagged"):
            moments = unfold(pooled["unit/moments"]).numpy()
            with using_threads(self._threads):
                familiar = reductions.main_axes(moments, len(pooled["unit/counts"]))
                fitted = join({"familiar": familiar}) | self._probes(fits, pooled, groups)
        judged = total(ask(list(fits), fitted, groups).values()) if fitted else {}
        if judged and judged["distances"].sum():
            limit = np.asarray(reductions.familiar_limit(judged["distances"]), np.float32)
            self.calibration = Calibration(
                self.calibration.temperature, familiar | {"limit": limit}
            )
            sizes = np.bincount(
                list(groups.values()), [f["unit/counts"].sum() for f in fits.values()]
            )
            self.found["probes"] = {
                kind: {name: float(right / count) for name, (right, count) in hits.items()}
                | {"guessing": float(shares.max() / shares.sum())}
                for kind, shares in (("class", pooled["unit/counts"]), ("site", sizes))
                if (hits := select(judged, kind))
            }

    def _probes(self, fits: dict[str, Arrays], pooled: Arrays, groups: dict[str, int]) -> Arrays:
        """Ridge regressions from each latent variable to the class, and to the site's domain."""
        heads, count = {}, max(groups.values()) + 1
        for name in (name for name in LATENTS if f"{name}/zz" in pooled):
            targets = {"class": pooled[f"{name}/zy"]}
            if count > 1 and not self._is_pooled:
                summed = np.stack([unfold(one[f"{name}/zz"])[-1].numpy() for one in fits.values()])
                targets["site"] = summed.T @ np.eye(count)[list(groups.values())]
            for kind, zy in targets.items():
                (head,) = solve(
                    {"zz": pooled[f"{name}/zz"], "zy": zy}, [_PROBE_PENALTY], torch.float64
                )
                heads[f"{kind}/{name}"] = head.numpy()
        return heads

    @contextmanager
    def _optional(self, loss: str) -> Iterator[None]:
        """Missing or malformed sums must not cost the run its result."""
        try:
            yield
        except (KeyError, IndexError, TypeError, ValueError) as error:
            self.warnings.append(f"{loss}: the sites' sums are unusable ({one_line(error)[:99]}).")
