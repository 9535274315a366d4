"""Results as tables for a terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from fedcausal_app.names import printable

ALL = "all tests"
_METRICS = {
    "accuracy": "Accuracy",
    "zero_shot": "Zero-shot",
    "novel_accuracy": "Without copies",
    "worst_accuracy": "Worst",
    "balanced_accuracy": "Balanced",
    "macro_f1": "Macro-F1",
    "auc": "AUC",
}


def as_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], title: str = "", numbers: bool = True
) -> Table:
    result = Table(title=Text(printable(title)) if title else None, box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        justify_right = numbers and index > 0
        result.add_column(
            Text(header), justify="right" if justify_right else "left", overflow="fold"
        )
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def metrics_table(
    scores: Sequence[tuple[str, Mapping[str, Any]]], lead: str, title: str = ""
) -> Table:
    """A row for each name and its scores. The metric `lead` comes first, then its zero-shot."""
    keys = dict.fromkeys([lead, "zero_shot", *_METRICS])
    shown = [key for key in keys if any(metrics.get(key) is not None for _, metrics in scores)]
    rows = [
        [name, *(percent(metrics.get(key)) for key in shown), f"{metrics['count']:,}"]
        for name, metrics in scores
    ]
    return table(["", *(_METRICS[key] for key in shown), "Images"], rows, title)


def scores_of(result: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    adapted = ", adapted" if result.get("adapted") else ""
    tests = [(f"test {name}{adapted}", metrics) for name, metrics in result["tests"].items()]
    return [("source validation", result["validation"]), *tests] if result["validation"] else tests


def scores_alone(result: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """For the method `local`, each source's own rows."""
    return [
        (f"{site} alone: {name}", scores)
        for site, own in result.get("alone", {}).items()
        for name, scores in scores_of(own | {"adapted": result["adapted"]})
    ]


def describe_kept(result: Mapping[str, Any]) -> str:
    if "alone" in result:
        return f"the mean over {len(result['alone'])} sites alone"
    return f"kept round {result['selected_round']} of {result['rounds']}"


def results_table(result: Mapping[str, Any]) -> Table:
    from fedcausal_app.evaluation.headline import leading_metric_of

    lead, rows = leading_metric_of([result]), scores_of(result)
    if "zero_shot" in result:
        base = dict(scores_of(result["zero_shot"] | {"adapted": result["adapted"]}))
        rows = [(name, {**own, "zero_shot": base.get(name, {}).get(lead)}) for name, own in rows]
    title = f"{result['method']}, {describe_kept(result)}"
    scores = metrics_table(rows + scores_alone(result), lead, title)
    if not result["tests"]:
        scores.caption = "No target was held out, so nothing here measures an unseen site."
    if privacy := result.get("privacy"):
        scores.caption = f"{describe_privacy(privacy)} Validation scores are withheld."
    return scores


def describe_privacy(privacy: Mapping[str, Any]) -> str:
    return f"ε = {privacy['epsilon']:.3g} and δ = {privacy['delta']:g} for each {privacy['unit']}."
