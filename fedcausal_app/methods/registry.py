"""Find a method by name. Its module, and torch with it, is imported only when needed."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any

from fedcausal_app.errors import InputError, one_line, unknown

if TYPE_CHECKING:
    from fedcausal_app.methods.fedavg import FedAvg
    from fedcausal_app.settings import Settings

# name: (class, one line for `fedcausal list`)
METHODS = {
    "fedavg": ("fedcausal_app.methods.fedavg:FedAvg", "Average the sites' weights."),
    "feduni": (
        "fedcausal_app.methods.feduni:FedUni",
        "Train on private counterfactuals, and mask inactive features.",
    ),
}


def check_name(name: str) -> None:
    if name not in METHODS and ":" not in name:
        raise unknown("method", name, METHODS)


def load(name: str) -> type[FedAvg]:
    from fedcausal_app.methods.fedavg import FedAvg

    check_name(name)
    try:
        found = pkgutil.resolve_name(METHODS[name][0] if name in METHODS else name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot load the method {name!r} ({one_line(error)}). "
            "Install its package, or add its folder to PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, FedAvg)):
        raise InputError(f"{name!r} is not a method. Derive it from {METHODS['fedavg'][0]}.")
    return found


def describe_options() -> dict[str, tuple[Any, str]]:
    """The default and meaning of each built-in method's own keys."""
    return {
        key: description
        for name in METHODS
        for key, description in load(name).options_type.describe(f"{name}.").items()
    }


def create(settings: Settings) -> FedAvg:
    """The chosen method. Keys of other methods are checked too, so one file can serve several."""
    from fedcausal_app.settings.schema import unknown_key

    chosen = load(settings.method)
    for key in settings.options:
        owner = key.partition(".")[0]
        if owner == chosen.name:
            continue
        if owner not in METHODS:
            own = chosen.options_type.describe(f"{chosen.name}.")
            raise unknown_key(key, [*describe_options(), *own])
        load(owner).options_type.parse(settings.options_of(owner), f"{owner}.")
    return chosen(settings)
