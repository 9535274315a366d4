"""The score that tables and reports lead with: accuracy, or balanced where classes are uneven."""

from collections import Counter
from collections.abc import Iterable, Sequence

from fedcausal_app.common.names import name_key
from fedcausal_app.evaluation.intervals import Estimate, wilson_interval
from fedcausal_app.evaluation.metrics import EFFECTIVE, Metrics
from fedcausal_app.stored.result import RunResult

TITLES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
_UNEVEN = 1.5  # the largest class over the smallest


def leading_metric(class_counts: Iterable[Iterable[int]]) -> str:
    """The key of the score to lead with, given some sets' counts of images by class."""
    for counts in class_counts:
        present = [count for count in counts if count]
        if not present or max(present) >= _UNEVEN * min(present):  # hidden ones may be uneven
            return "balanced_accuracy"
    return "accuracy"


def leading_metric_of(results: Iterable[RunResult]) -> str:
    """`leading_metric` for runs, from the classes of each test and of all sources together."""
    sets = []
    for result in results:
        if is_multi_label(result):
            return "balanced_accuracy"
        sets.append(_source_counts(result, "train", "validation"))
        sets += [counts_in_test(result, name) for name in result["tests"]]
    return leading_metric(sets)


def is_multi_label(result: RunResult) -> bool:
    """Whether the run's examples have several findings."""
    return result["task"].startswith("multi-label")


def _source_counts(result: RunResult, *splits: str) -> list[int]:
    """The images of each class at all sources together. A privacy mode gives only zeros."""
    counts: Counter[str] = Counter()
    for site in result["sites"].values():
        if site["role"] == "source":
            for split in splits:
                counts.update({name_key(k): n for k, n in site["counts"].get(split, {}).items()})
    return list(counts.values())


def counts_in_test(result: RunResult, test: str) -> list[int]:
    """The test's images of each class that the model knows."""
    known = set(map(name_key, result["classes"]))
    targets = (site for site in result["sites"].values() if site["role"] == "target")
    counts = next(site["counts"][test] for site in targets if test in site["counts"])
    return [count for name, count in counts.items() if name_key(name) in known]


def with_interval(scores: Metrics, metric: str, class_counts: Sequence[int] = ()) -> Estimate:
    """A score with Wilson's interval, at its effective sample size.

    Where the scores do not give that, it comes from the classes' counts.
    """
    images: float = scores["count"]
    present = [count for count in class_counts if count]
    if metric == "balanced_accuracy" and present:
        images = len(present) ** 2 / sum(1 / count for count in present)
    images = scores.get(EFFECTIVE[metric], images)
    return Estimate(scores[metric], *wilson_interval(scores[metric], images))


def estimates_of(result: RunResult, metric: str) -> dict[str | None, Estimate]:
    """`with_interval` for a run's source validation, under `None`, and for each of its tests."""
    estimates: dict[str | None, Estimate] = {}
    if validation := result["validation"]:
        estimates[None] = with_interval(validation, metric, _source_counts(result, "validation"))
    for name, scores in result["tests"].items():
        estimates[name] = with_interval(scores, metric, counts_in_test(result, name))
    return estimates


def unseen_tests(result: RunResult, source_p: Sequence[float]) -> list[str]:
    """The names of a run's out-of-distribution tests, whose images are unlike its sources'."""
    sites = result["sites"]
    sources = [site for site in sites.values() if site["role"] == "source"]

    def is_unseen(test: str) -> bool:
        if test in sites:
            return all(site["domain"] != sites[test]["domain"] for site in sources)
        return float(test.removeprefix("p=")) < min(source_p)  # a coloured benchmark's test

    return list(filter(is_unseen, result["tests"]))
