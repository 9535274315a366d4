"""The model card: the `README.md` in a model's folder."""

from fedcausal_app.common.names import counted, unit_of
from fedcausal_app.evaluation import tables
from fedcausal_app.evaluation.forecast import describe_forecast
from fedcausal_app.evaluation.headline import TITLES, is_multi_label, leading_metric_of
from fedcausal_app.evaluation.tables import as_markdown, describe_privacy
from fedcausal_app.stored.result import RunResult

_MOST_CLASSES = 50


def model_card(result: RunResult, class_counts: list[int], examples: int) -> str:
    """The card as Markdown. It names no path, and gives no count that a privacy mode withholds."""
    sources = counted(sum(site["role"] == "source" for site in result["sites"].values()), "site")
    privacy, unit = result["privacy"], unit_of(result["task"])
    answer = (
        "tells which of these each {} has"
        if is_multi_label(result)
        else "gives every {} one of these classes"
    )
    backbone, is_local, _ = result["backbone"].partition("local-dir:")
    if is_local:
        backbone += "a local model"
    backbone = tables.describe_backbone(backbone, result["tune"])
    backbone = f"a {backbone}" if result["frozen"] else backbone
    classes = [as_markdown(name) for name in result["classes"]]
    if not privacy:
        classes = [f"{name} ({n:,})" for name, n in zip(classes, class_counts, strict=True)]
    if len(classes) > _MOST_CLASSES:
        classes[_MOST_CLASSES:] = [f"and {len(classes) - _MOST_CLASSES:,} more"]
    scores = tables.score_grid(
        tables.scores_of(result), leading_metric_of([result]), headings=TITLES, task=result["task"]
    )
    lines = [
        "# Image classifier",
        "",
        f"Trained by fedcausal {result['versions']['fedcausal']} "
        f"with {as_markdown(result['method'])}, on {as_markdown(backbone)}. It is round "
        f"{result['selected_round']} of {result['rounds']}. Use it with `fedcausal predict`.",
        "",
        "## Data",
        "",
        f"{sources} trained" + ("." if privacy else f", on {examples:,} {unit}s."),
        f"It holds the data of: {', '.join(map(as_markdown, result['trained_on']))}.",
        f"Classes: {', '.join(classes)}.",
        "",
        "## Results",
        "",
        tables.markdown_table(scores),
        *(["", forecast] if (forecast := describe_forecast(result)) else []),
        "",
        "## Limits",
        "",
        f"- It {answer.format(unit)}, whatever the {unit} shows.",
        "- A new site can differ more than those tested. Check it there with `fedcausal evaluate`."
        if result["tests"]
        else "- No site was held out, so it has not been tested at a new one.",
        *(f"- {text}" for text in result["skipped"]),
        f"- Differential privacy: {describe_privacy(privacy)}"
        if privacy
        else "- Its files can reveal something of the training images.",
    ]
    if result["calibrated"]:
        lines.append("- Its confidence is calibrated on the sources, and often too high elsewhere.")
    if warnings := len(result["warnings"]):
        lines.append(f"- Its run gave {counted(warnings, 'warning')}. See the run's report.")
    return "\n".join(lines) + "\n"
