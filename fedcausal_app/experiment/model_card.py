"""The short card that goes with a model's folder."""

from collections.abc import Mapping
from typing import Any

from fedcausal_app.evaluation.headline import TITLES, leading_metric_of
from fedcausal_app.evaluation.tables import as_markdown, describe_privacy, percent, scores_of

_MOST_CLASSES = 50


def model_card(result: Mapping[str, Any], class_counts: list[int]) -> str:
    """It names no path, and gives no count that a privacy mode withholds."""
    sources = [site for site in result["sites"].values() if site["role"] == "source"]
    privacy, backbone = result["privacy"], result["backbone"].split("local-dir:")[0]
    backbone += "a local model" * ("local-dir:" in result["backbone"])
    counts = [""] * len(class_counts) if privacy else [f" ({n:,})" for n in class_counts]
    classes = [as_markdown(name) + n for name, n in zip(result["classes"], counts, strict=True)]
    more = f", and {len(classes) - _MOST_CLASSES:,} more" * (len(classes) > _MOST_CLASSES)
    metrics = list(dict.fromkeys([leading_metric_of([result]), *TITLES]))
    lines = [
        "# Image classifier",
        "",
        f"Trained by fedcausal {result['versions']['fedcausal']} "
        f"with {as_markdown(result['method'])}, "
        f"on {'a frozen ' * result['frozen']}{as_markdown(backbone)}. It is round "
        f"{result['selected_round']} of {result['rounds']}. Use it with `fedcausal predict`.",
        "",
        "## Data",
        "",
        f"{len(sources)} site(s) trained"
        + ("." if privacy else f", on {sum(class_counts):,} images."),
        f"Classes: {', '.join(classes[:_MOST_CLASSES])}{more}.",
        "",
        "## Results",
        "",
        f"| | {' | '.join(TITLES[key] for key in metrics)} | Images |",
        "|---|--:|--:|--:|",
        *(
            f"| {as_markdown(name)} | {' | '.join(percent(scores[key]) for key in metrics)} | "
            f"{scores['count']:,} |"
            for name, scores in scores_of(result)
        ),
        "",
        "## Limits",
        "",
        "- It gives every image one of these classes, whatever the image shows.",
        "- A new site can differ more than those tested. Check it there with `fedcausal evaluate`."
        if result["tests"]
        else "- No site was held out, so nothing here says how it does at a new one.",
        *(f"- {text}" for text in result["skipped"]),
        f"- Differential privacy: {describe_privacy(privacy)}"
        if privacy
        else "- Its files can reveal something of the training images.",
    ]
    if result["calibrated"]:
        lines.append("- Its confidence is calibrated on the sources, and often too high elsewhere.")
    if warnings := len(result["warnings"]):
        lines.append(f"- Its run gave {warnings} warning(s). See the run's report.")
    return "\n".join(lines) + "\n"
