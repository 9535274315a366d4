"""What a command asks of a ServerApp in another process. It travels as `order` in the run config.

Settings are flat, as `Settings.given` returns them.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, get_args

from fedcausal_app.errors import InputError
from fedcausal_app.version import VERSION


@dataclass(frozen=True)
class TrainOrder:
    """`fedcausal run`, or `resume` of a run whose folder the command could read."""

    settings: dict[str, Any]
    given: dict[str, Any] | None = None  # the user's own, if the engine has filled some in
    resume: bool = False
    is_dry: bool = False
    registered: list[str] | None = None  # a deployment's sites


@dataclass(frozen=True)
class ResumeOrder:
    """`fedcausal resume` of a run whose folder is only on the server."""

    run: str
    changes: dict[str, Any]
    trust_code: bool
    registered: list[str]


@dataclass(frozen=True)
class UpdateOrder:
    """`fedcausal update`. Its fields are the arguments of `api.update`."""

    run: str
    add: Sequence[str] = ()
    remove: Sequence[str] = ()
    changes: dict[str, Any] = field(default_factory=dict)
    trust_code: bool = False
    reveal: bool = False
    classes: Sequence[str] = ()  # the federation's, for a run that names none


@dataclass(frozen=True)
class CountOrder:
    """`fedcausal inspect --engine`."""

    settings: dict[str, Any]


@dataclass(frozen=True)
class EvaluateOrder:
    """`fedcausal evaluate --engine`."""

    model: str
    settings: dict[str, Any]


Order = TrainOrder | ResumeOrder | UpdateOrder | CountOrder | EvaluateOrder


def write_order(order: Order) -> str:
    """The order as JSON."""
    return json.dumps({"kind": type(order).__name__, "fields": asdict(order)})


def read_order(text: str) -> Order:
    """Undo `write_order`."""
    kinds: dict[str, type[Order]] = {kind.__name__: kind for kind in get_args(Order)}
    content = json.loads(text)
    try:
        return kinds[content["kind"]](**content["fields"])
    except (KeyError, TypeError):
        raise InputError(
            f"The server has fedcausal {VERSION}, and cannot read what this command sent. Install "
            "the same release here and on the server."
        ) from None
