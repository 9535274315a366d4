"""The server's step of every analysis: calibrate the kept model, and make `analysis.json`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fedcausal_app.common.arrays import Arrays, join, select, total
from fedcausal_app.common.hardware import using_threads
from fedcausal_app.diagnostics import features, predictions
from fedcausal_app.diagnostics.multi_label import prevalence_of, summarise_findings
from fedcausal_app.errors import one_line
from fedcausal_app.models.calibration import NO_UNFAMILIAR_FLAG, NOT_CALIBRATED, Calibration
from fedcausal_app.tasks import Task

# ask(sources, fitted, labels) returns each source's sums. While `fitted` is empty they are those of
# its validation images, with `Examination.to_fit` under `fit/`. After that they are those of
# `Examination.to_judge`, and `labels` has each source's label for the site probe.
AskSums = Callable[[list[str], Arrays, dict[str, int]], dict[str, Arrays]]

_COUNTS = ("scored", "counts", "hits", "claimed", "confusion")
_MOST_SOURCES = 64
_LEAST_TO_FIT = 10  # images
_TOO_FEW = (
    "the sources have too few validation images, and deployed sites use only classes with five. "
    "Add images, or raise 'validation-share'"
)


def summarise(sums: Arrays, raw: int = 0, calibrated: int = 1) -> dict[str, Any]:
    """The analysis of one group of images, from its sums.

    `raw` and `calibrated` are indices into the temperatures that the sums were made at.
    """
    if "sides" in sums:
        summary = summarise_findings(sums)
    else:
        summary = {n: sums[n].round().astype(int).tolist() for n in _COUNTS if n in sums}
        summary["raw"] = predictions.reliability_curve(sums, raw)
        summary["calibrated"] = predictions.reliability_curve(sums, calibrated)
        if "odds" in sums:
            summary["roc"] = [predictions.roc_curve(odds) for odds in sums["odds"]]
    for name in ("shortcut", "unfamiliar"):
        part, whole = sums.get(name, (0, 0))
        if whole:
            summary[name] = float(part / whole)
    return summary | features.summarise_features(sums)


class Analysis:
    """Turns the sites' sums into the model's `calibration`, and into `found` for `analysis.json`.

    `domains` maps each source to its domain. `ask` is `None` if the sources may send no sums.
    With `is_pooled`, as under secure aggregation, each source's answer is the mean of them all.
    """

    def __init__(
        self,
        domains: dict[str, str],
        ask: AskSums | None,
        is_pooled: bool,
        threads: int | None,
        task: Task,
    ) -> None:
        self._domains, self._ask, self._is_pooled, self._threads = domains, ask, is_pooled, threads
        self._masks: dict[str, Any] = {}
        self.calibration = Calibration(task=task)
        self.found: dict[str, Any] = {"temperature": None, "validation": None, "tests": {}}
        self.warnings: list[str] = []
        self.skipped: list[str] = []  # what the model goes without, and why

    def of_sources(self) -> None:
        """Calibrate the model, and fit its flag for unfamiliar images."""
        why = "under differential privacy the sources send nothing to fit that to"
        if self._ask:
            why = self._fit_to_sources(self._ask)
        if self.found["temperature"] is None:
            self.skipped.append(f"{NOT_CALIBRATED}: {why}.")
        if not self.calibration.familiar:
            self.skipped.append(f"{NO_UNFAMILIAR_FLAG}: {why}.")

    def _fit_to_sources(self, ask: AskSums) -> str:
        """Fit as much as the sums allow, and return the reason for whatever is not fitted."""
        sources = list(self._domains)
        by_site = ask(sources[:: math.ceil(len(sources) / _MOST_SOURCES)], {}, {})
        with self._optional("The model is not calibrated"):
            sums = total(by_site.values())
            if predictions.count_images(sums) < _LEAST_TO_FIT:
                return _TOO_FEW
            best = predictions.best_temperature(sums)
            self.found["validation"] = summarise(sums, predictions.UNSCALED, best)
            self.found["temperature"] = float(predictions.TEMPERATURES[best])
            self.calibration = replace(
                self.calibration,
                temperature=self.found["temperature"],
                prevalence=prevalence_of(sums) if "sides" in sums else (),
            )
            if not self._is_pooled:
                self._masks |= {
                    site: sent["mask"] for site, sent in by_site.items() if "mask" in sent
                }
        fits = {site: select(sent, "fit") for site, sent in by_site.items()}
        if sum(sent["unit/counts"].sum() for sent in fits.values() if sent) >= _LEAST_TO_FIT:
            self._fit_flag_and_probes(fits, ask)
        if self.warnings or not fits:
            return "the sources' sums were missing or unusable"
        return _TOO_FEW if any(fits.values()) else "it has too many classes and features"

    def of_targets(self, tests: dict[str, Arrays]) -> None:
        """Analyse each test's sums, which were made at a temperature of 1 and at the model's."""
        for name, sums in tests.items():
            with self._optional(f"Test {name!r} is not analysed"):
                self.found["tests"][name] = summarise(sums)
                if "mask" in sums:
                    self._masks[name] = sums["mask"]
        with self._optional("The masks are not compared"):
            if len(self._masks) > 1:
                self.found["overlap"] = features.mask_overlap(self._masks)

    def _fit_flag_and_probes(self, fits: dict[str, Arrays], ask: AskSums) -> None:
        labels = features.site_labels({site: self._domains[site] for site in fits})
        pooled = total(fits.values())
        fitted: Arrays = {}
        with self._optional("Unfamiliar images are not flagged"), using_threads(self._threads):
            familiar = features.fit_axes(pooled)
            heads = features.fit_probes(fits, pooled, labels, self._is_pooled)
            fitted = join({"familiar": familiar}) | heads
        held_out = total(ask(list(fits), fitted, labels).values()) if fitted else {}
        if held_out and held_out["distances"].sum():
            familiar["limit"] = features.fit_limit(held_out["distances"])
            self.calibration = replace(self.calibration, familiar=familiar)
            self.found["probes"] = features.summarise_probes(held_out, fits, pooled, labels)

    @contextmanager
    def _optional(self, loss: str) -> Iterator[None]:
        """Turn missing or malformed sums into a warning, so that the run keeps its result."""
        try:
            yield
        except (KeyError, IndexError, TypeError, ValueError) as error:
            self.warnings.append(f"{loss}: the sites' sums are unusable ({one_line(error)[:99]}).")
