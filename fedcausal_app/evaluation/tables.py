"""Results as text: rows of scores, and tables for a terminal, Markdown and a notebook."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from fedcausal_app.common.names import counted, printable, unit_of
from fedcausal_app.evaluation.headline import leading_metric_of
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.stored.result import ModelScores, RunResult

ScoreRows = Sequence[tuple[str, Metrics]]  # each row's name and scores

ALL = "all tests"
_METRICS = {
    "accuracy": "Accuracy",
    "zero_shot": "Zero-shot",
    "accuracy_with_copies": "With copies",
    "worst_accuracy": "Worst",
    "balanced_accuracy": "Balanced",
    "macro_f1": "Macro-F1",
    "auc": "AUC",
}
FINDINGS_METRICS = {
    "auc": "Mean AUC",
    "average_precision": "Mean average precision",
    "balanced_accuracy": "Balanced",
    "macro_f1": "Macro-F1",
}


def as_markdown(text: str) -> str:
    """Escape `text`, so that Markdown shows it as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], title: str = "", numbers: bool = True
) -> Table:
    """A Rich table of plain text. With `numbers`, all columns but the first align right."""
    result = Table(title=Text(printable(title)) if title else None, box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        is_number = numbers and index > 0
        result.add_column(Text(header), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def percent(value: float | None) -> str:
    """A fraction as "12.3%", or a dash for `None`."""
    return "-" if value is None else f"{value:.1%}"


def markdown_table(grid: Sequence[Sequence[str]]) -> str:
    """A header and its rows as Markdown. All columns but the first align right."""
    header, *rows = (
        "|" + "".join(f" {as_markdown(cell)} |" if cell else " |" for cell in row) for row in grid
    )
    return "\n".join([header, "|---" + "|--:" * (len(grid[0]) - 1) + "|", *rows])


def html_table(grid: Sequence[Sequence[str]], title: str = "") -> str:
    """A header and its rows as HTML. All text is escaped."""
    rows = (_elements("td" if number else "th", row) for number, row in enumerate(grid))
    return f"<table>{_elements('caption', [title])}<tr>{'</tr><tr>'.join(rows)}</tr></table>"


def html_sentences(sentences: Iterable[str]) -> str:
    """A paragraph for each sentence."""
    return _elements("p", sentences)


def _elements(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(printable(text))}</{tag}>" for text in texts)


def score_grid(
    rows: ScoreRows, *first: str, headings: Mapping[str, str] = _METRICS, task: str = "single-label"
) -> list[list[str]]:
    """A header and a line for each row. The metrics in `first` lead, and empty ones are dropped."""
    if task.startswith("multi-label"):
        first, headings = (), FINDINGS_METRICS
    known = {key for _, scores in rows for key, value in scores.items() if value is not None}
    columns = {key: headings[key] for key in [*first, *headings] if key in known}
    grid = [["", *columns.values(), f"{unit_of(task).title()}s"]]
    for name, scores in rows:
        grid.append([name, *(percent(scores.get(key)) for key in columns), f"{scores['count']:,}"])
    return grid


def with_interval_text(values: Mapping[str, Any], key: str) -> str:
    """Such as "81% (74–87)", from `key` and `key_interval`. A dash if there is no such score."""
    if values.get(key) is None:
        return "-"
    low, high = values[f"{key}_interval"]
    return f"{values[key]:.0%} ({100 * low:.0f}–{100 * high:.0f})"


def findings_grid(test: Metrics, validation: Metrics | None = None) -> list[list[str]]:
    """A line for each finding of a multi-label test, with its AUC at the sources if it is given."""
    titles = {"auc": "AUC", "average_precision": "Average precision"}
    titles |= {"sensitivity": "Sensitivity", "specificity": "Specificity"}
    known = (validation or {}).get("findings", {})
    grid = [["", "AUC at sources", *titles.values(), "Present"]]
    for name, scores in test["findings"].items():
        before = f"{known[name]['auc']:.0%}" if name in known else "-"
        count = f"{scores['count']:,} of {scores['known']:,}"
        grid.append([name, before, *(with_interval_text(scores, key) for key in titles), count])
    return grid if known else [[line[0], *line[2:]] for line in grid]


def scores_of(result: RunResult, model: ModelScores | None = None) -> ScoreRows:
    """A run's rows: its source validation, unless that is withheld, and then each test.

    They are those of the kept model, unless another `model` in the result is given.
    """
    model, adapted = model or result, ", adapted" if result["adapted"] else ""
    tests = [(f"test {name}{adapted}", metrics) for name, metrics in model["tests"].items()]
    return [("source validation", model["validation"]), *tests] if model["validation"] else tests


def scores_alone(result: RunResult) -> ScoreRows:
    """Each source's rows, in a run whose sources trained alone. Otherwise empty."""
    return [
        (f"{site} alone: {name}", scores)
        for site, model in result.get("alone", {}).items()
        for name, scores in scores_of(result, model)
    ]


def describe_kept(result: RunResult) -> str:
    """Which model the scores belong to, such as "kept round 7 of 10"."""
    if "alone" in result:
        return f"the mean over {counted(len(result['alone']), 'site')} alone"
    return f"kept round {result['selected_round']} of {result['rounds']}"


def describe_backbone(name: str, trained_part: str) -> str:
    """A backbone's name, with what of it trains."""
    forms = {
        "head": "frozen {}",
        "lora": "{} with LoRA",
        "last-blocks": "{} with its last blocks tuned",
    }
    return forms.get(trained_part, "{}").format(name)


def results_grid(result: RunResult) -> tuple[str, list[list[str]]]:
    """The title and the grid of a run's scores."""
    lead = leading_metric_of([result])
    rows = scores_of(result)
    if "zero_shot" in result:
        base = dict(scores_of(result, result["zero_shot"]))
        rows = [(name, {**row, "zero_shot": base.get(name, {}).get(lead)}) for name, row in rows]
    title = f"{result['method']}, {describe_kept(result)}"
    return title, score_grid([*rows, *scores_alone(result)], lead, "zero_shot", task=result["task"])


def results_table(result: RunResult) -> Table:
    """The table that is printed when a run ends."""
    title, (header, *lines) = results_grid(result)
    scores = table(header, lines, title)
    if not result["tests"]:
        scores.caption = "No target was held out, so nothing here measures an unseen site."
    if privacy := result["privacy"]:
        scores.caption = f"{describe_privacy(privacy)} Validation scores are withheld."
    return scores


def describe_privacy(privacy: Mapping[str, Any]) -> str:
    """A run's differential privacy guarantee, as a sentence."""
    return f"ε = {privacy['epsilon']:.3g} and δ = {privacy['delta']:g} for each {privacy['unit']}."
