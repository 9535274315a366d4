"""What a cell of a label file means: blank, a flag, or one or several findings."""

import re
from collections import Counter
from collections.abc import Iterable

from fedcausal_app.common.names import name_key

_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SEPARATORS = re.compile(r"[|;,+/]")


def is_blank(cell: str) -> bool:
    """Whether the cell is empty, or holds what programs write for an empty one."""
    return cell.lower() in _BLANKS


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _WORDS.get(cell.lower())


def is_one(cell: str) -> bool:
    """Whether the cell says that a finding is there."""
    return _number(cell) == 1


def is_uncertain(cell: str) -> bool:
    """Whether the cell holds -1, which tables of findings use for "perhaps"."""
    return _number(cell) == -1


def is_flag(cell: str) -> bool:
    """Whether the cell is one of 1, 0, -1 and blank, however it is spelt."""
    return is_blank(cell) or _number(cell) in (1, 0, -1)


def findings_in(cell: str) -> list[str]:
    """The parts of `a|b`, of `a, b`, or of a list as Python and Label Studio write it."""
    inner = re.sub(r'^(\{"choices": *)?\[(.*)\]\}?$', r"\2", cell)
    parts = inner.split("|") if "|" in inner else _SEPARATORS.split(inner)
    return [name for part in parts if (name := part.strip(" '\""))]


def combined_labels(labels: Iterable[str]) -> list[str]:
    """Those of the distinct labels that list several findings. `cat, domestic` alone does not."""
    parts = {label: set(map(name_key, findings_in(label))) for label in sorted(set(labels))}
    uses = Counter(part for own in parts.values() for part in own)
    return [
        label
        for label, own in parts.items()
        if len(own) > 1 and ("|" in label or "[" in label or all(uses[part] > 1 for part in own))
    ]
