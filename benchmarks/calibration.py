"""What `calibrate` gains and promises at held-out sites, and what `evaluate --html` finds there.

    python benchmarks/calibration.py RUN...

Each run has held out one site, a folder of classes. In each draw, half of its patients (200 images
at most) are the site's folder, and the others test. The shares are those of the whole site.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from paired import print_table
from sklearn.metrics import balanced_accuracy_score

import fedcausal_app
from fedcausal_app.common.events import listening
from fedcausal_app.datasets.types import UNKNOWN
from fedcausal_app.inference.goals import Goals
from fedcausal_app.inference.labelled_images import LabelledOutputs, one_of_each
from fedcausal_app.inference.model import Model
from fedcausal_app.inference.recalibration import corrected, fit_site
from fedcausal_app.inference.score_fit import fit_scores
from fedcausal_app.inference.suspects import find_suspects
from fedcausal_app.stored.result import read_result

DRAWS, MOST_IMAGES, PLANTINGS = 20, 200, 5
WAYS = {  # each one's labels, and whether it is told the shares
    "shares": (0, True),
    "10 labels": (10, False),
    "30 labels": (30, False),
    "30 labels and shares": (30, True),
    "60 labels": (60, False),
}
Figures = Iterator[tuple[str, Any]]


@dataclass
class Site:
    model: Model
    images: LabelledOutputs

    def draw(self, rng: np.random.Generator) -> tuple[LabelledOutputs, LabelledOutputs]:
        """The folder's images in random order, and the test's. Both have every class."""
        images = self.images
        while True:
            order = rng.permutation(np.unique(images.units))
            sizes = np.bincount(images.units)[order].cumsum()
            is_own = np.isin(images.units, order[sizes <= min(MOST_IMAGES, len(images) // 2)])
            if set(images.labels[is_own]) == set(images.labels[~is_own]):
                return images.take(rng.permutation(np.flatnonzero(is_own))), images.take(~is_own)

    def accuracies(self, seed: int) -> Figures:
        rng, classes = np.random.default_rng(seed), len(self.model.classes)
        own, test = self.draw(rng)
        yield "before", score(test, test.log_probabilities)
        for name, (count, is_told) in WAYS.items():
            shares = np.bincount(self.images.labels) / len(self.images) if is_told else None
            yield name, self.after(with_labels(own, count), test, shares)
        common = seed % classes
        shares = np.where(np.arange(classes) == common, 0.9, 0.1 / (classes - 1))
        own = mostly(own, common, rng)
        yield "90% of one class: shares", self.after(with_labels(own, 0), test, shares)
        yield "90% of one class: 30 labels", self.after(with_labels(own, 30), test, None)

    def after(self, own: LabelledOutputs, test: LabelledOutputs, shares: Any) -> float:
        return score(test, corrected(fit_scores(own, self.model.spec.temperature, shares), test))

    def promises(self, seed: int) -> Figures:
        """Drawn with replacement: the site is then the whole population, and checks are exact."""
        rng, images, classes = np.random.default_rng(seed), self.images, self.model.classes
        positive, images = seed % len(classes), images.take(one_of_each(images.units, rng))
        if positive not in images.labels:
            return
        rows = rng.choice(np.flatnonzero(images.labels == positive), 28)
        for goals, labelled in (
            (Goals(coverage=0.9), rng.choice(len(images), 30)),
            (
                Goals(positive=classes[positive], sensitivity=0.8),
                np.r_[rows, rng.choice(len(images), 30)],
            ),
        ):
            drawn = images.take(np.r_[labelled, rng.choice(len(images), 100)])
            own = with_labels(replace(drawn, units=np.arange(len(drawn))), len(labelled))
            fit = fit_site(own, classes, self.model.spec.temperature, goals)
            logs, decision = corrected(fit.refit, images), fit.summary.decision(classes)
            if goals.coverage:
                sets = decision.sets(logs).numpy()
                yield "90% sets that hold the truth", sets[range(len(images)), images.labels].mean()
            else:
                is_found = decision.labels(logs).numpy()[images.labels == positive] == positive
                yield "Draws that keep a sensitivity of 80%", is_found.mean() >= 0.8

    def stated_gain(self, seed: int) -> Figures:
        own, test = self.draw(np.random.default_rng(seed))
        fit = fit_site(
            with_labels(own, 30), self.model.classes, self.model.spec.temperature, Goals()
        )
        labels = fit.summary.decision(self.model.classes).labels(corrected(fit.refit, test))
        gain = balanced_accuracy_score(test.labels, labels) - score(test, test.log_probabilities)
        stated = fit.summary.gain
        assert stated
        yield "30 labels: the stated gain, less the test's", stated.after - stated.before - gain
        yield "its interval holds the test's", stated.low <= gain <= stated.high
        yield "its interval lies above the test's", stated.low > gain

    def planted(self, seed: int) -> Figures:
        rng, images, classes = np.random.default_rng(seed), self.images, len(self.model.classes)
        wrong = rng.choice(len(images), round(0.05 * len(images)), replace=False)
        labels = images.labels.copy()
        labels[wrong] = (labels[wrong] + rng.integers(1, classes, len(wrong))) % classes
        rows = [one.row for one in find_suspects(self.model, replace(images, labels=labels))]
        by_model = np.argsort(images.log_probabilities[range(len(images)), labels])
        for name, order, times in (
            ("Wrong labels among the first 5%", rows, 1),
            ("among the first 10%", rows, 2),
            ("among the first 5%, by the model's own confidence", by_model, 1),
        ):
            yield name, np.isin(wrong, order[: times * len(wrong)]).mean()


def score(images: LabelledOutputs, logs: Any) -> float:
    return float(balanced_accuracy_score(images.labels, np.asarray(logs).argmax(axis=1)))


def with_labels(images: LabelledOutputs, count: int) -> LabelledOutputs:
    return replace(images, labels=np.where(np.arange(len(images)) < count, images.labels, UNKNOWN))


def mostly(images: LabelledOutputs, label: int, rng: np.random.Generator) -> LabelledOutputs:
    """Nine in ten of them have this label."""
    common, others = np.flatnonzero(images.labels == label), np.flatnonzero(images.labels != label)
    others = others[: max(round(len(common) / 9), 1)]
    return images.take(rng.permutation(np.r_[common[: 9 * len(others)], others]))


def main(runs: list[Path]) -> None:
    tables: list[Any] = [defaultdict(lambda: defaultdict(list)) for _ in range(2)]
    for run in runs:
        result, model = read_result(run), fedcausal_app.load(run, "cpu")
        data, (name,) = Path(result["data"]), result["tests"]
        site = Site(model, model.score_labelled(data / name, with_features=True)[2])
        for table, measure, draws in (
            (tables[0], site.accuracies, DRAWS),
            (tables[1], site.stated_gain, DRAWS // 2),
            (tables[1], site.promises, DRAWS // 2),
            (tables[1], site.planted, PLANTINGS),
        ):
            for seed in range(draws):
                for label, value in measure(seed):
                    table[label][data.stem, name].append(100 * float(value))
    scores, others = (
        {label: {key: mean(values) for key, values in row.items()} for label, row in table.items()}
        for table in tables
    )
    print_table(scores)
    for label, row in scores.items():
        change, key = min((row[key] - scores["before"][key], key) for key in row)
        print(f"{label}: the worst site is {key[1]}, with {change:+.1f}")
    for label, row in others.items():
        values = list(row.values())
        print(f"{label}: {mean(values):.1f}, from {min(values):.1f} to {max(values):.1f}")


if __name__ == "__main__":
    with listening(lambda event: None):
        main(list(map(Path, sys.argv[1:])))
