"""`fedcausal list`."""

from collections.abc import Callable
from typing import Annotated

import typer

from fedcausal_app.common.field_encoders import FIELD_ENCODERS, SHORT_NAMES
from fedcausal_app.errors import unknown


def _methods() -> list[list[str]]:
    from fedcausal_app.methods.registry import METHODS
    from fedcausal_app.settings.schema import REFERENCE_METHODS

    summaries = {name: entry.summary for name, entry in METHODS.items()} | REFERENCE_METHODS
    return [list(item) for item in summaries.items()]


def _rules() -> list[list[str]]:
    from fedcausal_app.methods.rules import RULES

    return [[name, summary] for name, (_, summary) in RULES.items()]


def _backbones() -> list[list[str]]:
    from fedcausal_app.models import BACKBONES

    of_fields = {name: FIELD_ENCODERS[full].summary() for name, full in SHORT_NAMES.items()}
    return [list(item) for item in (BACKBONES | of_fields).items()]


def _shipped(kind: str) -> list[list[str]]:
    from fedcausal_app.settings.files import read_shipped, shipped

    return [[name, read_shipped(kind, name)["description"]] for name in shipped(kind)]


def _settings() -> list[list[str]]:
    from fedcausal_app.methods.registry import describe_options
    from fedcausal_app.settings import Settings

    def spell(value: object) -> str:
        if isinstance(value, tuple | dict):
            return ",".join(map(str, value))
        return "" if value is None else str(value).lower()

    described = Settings.describe() | describe_options()
    return [[key, spell(default), meaning] for key, (default, meaning) in described.items()]


TOPICS: dict[str, Callable[[], list[list[str]]]] = {
    "methods": _methods,
    "rules": _rules,
    "data": lambda: _shipped("card"),
    "backbones": _backbones,
    "presets": lambda: _shipped("preset"),
    "profiles": lambda: _shipped("profile"),
    "recipes": lambda: _shipped("recipe"),
    "settings": _settings,
}


def list_names(
    topic: Annotated[str | None, typer.Argument(help=f"One of: {', '.join(TOPICS)}.")] = None,
) -> None:
    """List the methods, data, backbones, presets and recipes, or the settings."""
    from fedcausal_app.evaluation.tables import table
    from fedcausal_app.experiment.progress import plain_console

    if topic and topic not in TOPICS:
        raise unknown("topic", topic, TOPICS)
    console = plain_console()
    for name in [topic] if topic else [name for name in TOPICS if name != "settings"]:
        headers = ["Setting", "Default", "Meaning"] if name == "settings" else [name.title(), ""]
        console.print(table(headers, TOPICS[name](), numbers=False), soft_wrap=False)
    if not topic:
        console.print("`fedcausal list settings` shows every setting.")
