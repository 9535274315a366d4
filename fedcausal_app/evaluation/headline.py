"""The score that tables and reports lead with: accuracy, or balanced where classes are uneven."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedcausal_app.common.names import name_key
from fedcausal_app.evaluation.intervals import Estimate, wilson_interval
from fedcausal_app.evaluation.metrics import EFFECTIVE

TITLES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
_UNEVEN = 1.5  # the largest class over the smallest

Result = Mapping[str, Any]  # the content of a result.json


def leading_metric(class_counts: Iterable[Iterable[int]]) -> str:
    """The key of the score to lead with, given some sets' counts of images by class."""
    for counts in class_counts:
        present = [count for count in counts if count]
        if not present or max(present) >= _UNEVEN * min(present):  # hidden ones may be uneven
            return "balanced_accuracy"
    return "accuracy"


def leading_metric_of(results: Iterable[Result]) -> str:
    """`leading_metric` for runs, from the classes of each test and of all sources together."""
    sets = []
    for result in results:
        sets += [source_counts(result), *(counts_in_test(result, name) for name in result["tests"])]
    return leading_metric(sets)


def source_counts(result: Result, splits: Iterable[str] = ("train", "validation")) -> list[int]:
    """The images of each class at all sources together. A privacy mode gives only zeros."""
    counts: Counter[str] = Counter()
    for site in result["sites"].values():
        if site["role"] == "source":
            for split in splits:
                counts.update({name_key(k): n for k, n in site["counts"].get(split, {}).items()})
    return list(counts.values())


def counts_in_test(result: Result, test: str) -> list[int]:
    """The test's images of each class that the model knows."""
    known = set(map(name_key, result["classes"]))
    targets = (site for site in result["sites"].values() if site["role"] == "target")
    counts = next(site["counts"][test] for site in targets if test in site["counts"])
    return [count for name, count in counts.items() if name_key(name) in known]


def with_interval(scores: Mapping[str, Any], metric: str, class_counts: list[int]) -> Estimate:
    """A score with Wilson's interval, at its effective sample size.

    Where the scores do not give that, it comes from the classes' counts.
    """
    images = scores["count"]
    present = [count for count in class_counts if count]
    if metric == "balanced_accuracy" and present:
        images = len(present) ** 2 / sum(1 / count for count in present)
    images = scores.get(EFFECTIVE[metric], images)
    return Estimate(scores[metric], *wilson_interval(scores[metric], images))


def estimates_of(result: Result, metric: str) -> dict[str | None, Estimate]:
    """`with_interval` for a run's source validation, under `None`, and for each of its tests."""
    found: dict[str | None, Estimate] = {}
    if validation := result["validation"]:
        found[None] = with_interval(validation, metric, source_counts(result, ["validation"]))
    for name, scores in result["tests"].items():
        found[name] = with_interval(scores, metric, counts_in_test(result, name))
    return found


def unseen_tests(result: Result, source_p: Sequence[float]) -> list[str]:
    """The names of a run's out-of-distribution tests, whose images are unlike its sources'."""
    sites = result["sites"]
    sources = [site for site in sites.values() if site["role"] == "source"]

    def is_unseen(test: str) -> bool:
        if test in sites:
            return all(site["domain"] != sites[test]["domain"] for site in sources)
        return float(test.removeprefix("p=")) < min(source_p)  # a coloured benchmark's test

    return list(filter(is_unseen, result["tests"]))
