"""Attention against the mean feature, on bags with one abnormal image, each site held out in turn.

    python benchmarks/cases.py colon DATA/colon OUT
    python benchmarks/cases.py glioma DATA/cases-glioma OUT SLICES.csv
    python benchmarks/cases.py whole DATA/cases-colon OUT

`colon` draws 80 bags of 12 fields for each site. `glioma` makes two bags of each patient, from a
table of `path` and `shows_tumour`. `whole` takes the cases as they are, and sets them against the
mean answer of a model of single images.
"""

import csv
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import fedcausal_app

Bag = tuple[str, list[Path], list[Path]]  # its site, its normal images, and its abnormal one if any
RUN: dict[str, Any] = {"preset": "cpu", "engine": "inline", "report": False, "progress": False}


def colon_bags(root: Path) -> Iterator[Bag]:
    rng = random.Random(0)
    for site in sorted(path for path in root.iterdir() if path.is_dir()):
        benign, malignant = (
            sorted((site / name).iterdir()) for name in ("benign", "adenocarcinoma")
        )
        for number in range(80):
            yield site.name, rng.sample(benign, 12 - number % 2), rng.sample(malignant, number % 2)


def glioma_bags(root: Path, table: Path) -> Iterator[Bag]:
    """A patient's slices without tumour, and the same with one of them replaced by one with."""
    rng, patients = random.Random(0), defaultdict(list)
    for row in csv.DictReader(table.read_text().splitlines()):
        patients[Path(row["path"]).parent].append((root / row["path"], row["shows_tumour"] == "1"))
    for patient, slices in sorted(patients.items()):
        clear, tumour = ([path for path, has in slices if has == side] for side in (False, True))
        if len(clear) > 2 and tumour:
            yield patient.parts[0], clear, []
            yield patient.parts[0], rng.sample(clear, len(clear) - 1), rng.sample(tumour, 1)


def score_bags(bags: list[Bag], out: Path) -> None:
    rows = [
        [path.absolute(), site, f"bag{number}", "abnormal" if abnormal else "normal"]
        for number, (site, normal, abnormal) in enumerate(bags)
        for path in normal + abnormal
    ]
    tables = {site: [row for row in rows if row[1] == site] for site, *_ in bags}
    out.mkdir(parents=True, exist_ok=True)
    for name, some in {"all": rows, **tables}.items():
        with (out / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["path", "site", "case", "label"], *some])
    wanted = {f"bag{n}": abnormal[0].name for n, (_, _, abnormal) in enumerate(bags) if abnormal}
    settings: dict[str, Any] = RUN | {"data": out / "all.csv", "columns": {"case": "case"}}
    scores = []
    for site in tables:
        mean = fedcausal_app.run(**settings, target=site, rounds=0, out=out / f"mean-{site}")
        run = fedcausal_app.run(**settings, target=site, out=out / f"attention-{site}")
        positives = [row for row in tables[site] if row[3] == "abnormal"]
        with (out / "positives.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["path", "site", "case", "label"], *positives])
        hits = [
            one.attention.top(1)[0][0] == wanted[str(one.path)]
            for one in fedcausal_app.load(run).predict(out / "positives.csv")
            if one.attention
        ]
        scores.append([*(each.result["tests"][site]["auc"] for each in (mean, run)), fmean(hits)])
        print(f"{site}, {2 * len(hits)} bags:", describe(scores[-1]), flush=True)
    print("Mean:", describe(np.mean(scores, axis=0).tolist()))


def describe(scores: list[float]) -> str:
    return "AUC {:.1%} by the mean, {:.1%} by attention; top image right in {:.0%}".format(*scores)


def score_whole(root: Path, out: Path) -> None:
    for site in sorted(path for path in root.iterdir() if path.is_dir()):
        settings: dict[str, Any] = RUN | {"data": root, "target": site.name}
        by_case = fedcausal_app.run(
            **settings, layout="site/class/case", out=out / f"cases-{site.name}"
        )
        run = fedcausal_app.run(
            **settings, layout="site/class/group", out=out / f"images-{site.name}"
        )
        model, cases = fedcausal_app.load(run), sorted(site.glob("*/*"))
        truth = [model.classes.index(case.parent.name) for case in cases]
        means = np.array(
            [np.mean([np.asarray(p.probabilities) for p in model.predict(c)], 0) for c in cases]
        )
        test = by_case.result["tests"][site.name]
        print(
            f"{site.name}, {len(cases)} cases: by case, AUC {test['auc']:.1%} and balanced "
            f"{test['balanced_accuracy']:.1%}; by the images' mean, "
            f"{roc_auc_score(truth, means[:, 1]):.1%} and "
            f"{balanced_accuracy_score(truth, means.argmax(axis=1)):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    kind, (root, out, *table) = sys.argv[1], map(Path, sys.argv[2:])
    if kind == "whole":
        score_whole(root, out)
    else:
        score_bags(list(colon_bags(root) if kind == "colon" else glioma_bags(root, *table)), out)
