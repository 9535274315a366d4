"""Flags that several commands share. All are text, so that the schema alone checks the values."""

from typing import Annotated, Any

import typer


def _not_blank(value: Any) -> Any:
    """`--target "$UNSET"` must not quietly train on the domain that was to be held out."""
    given = [value] if isinstance(value, str) else value or []
    if not all(text.strip(", ") for text in given):
        raise typer.BadParameter("it is empty. Give a value, or leave the flag out.")
    return value


def flag(metavar: str, text: str, *names: str) -> Any:
    """Return a Typer option with this help text, which refuses an empty value."""
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, callback=_not_blank)


def keywords(context: typer.Context) -> dict[str, Any]:
    """Return a command's arguments as keywords for the function of the same name in `api`."""
    given = {name: None if value in ((), []) else value for name, value in context.params.items()}
    given["set"] = given.pop("pairs")
    return given


Data = Annotated[str | None, flag("DATA", "A folder, a label file or a card (colored-digits).")]
Clients = Annotated[str | None, flag("N", "Training sites in all.")]
Rounds = Annotated[str | None, flag("N", "Rounds of training.")]
Backbone = Annotated[str | None, flag("NAME", "One of `fedcausal list backbones`.")]
ImageSize = Annotated[str | None, flag("PX", "Side of the images.")]
Preset = Annotated[str | None, flag("NAME", "cpu or paper.")]
Engine = Annotated[str | None, flag("NAME", "ray (default), inline, or a deployment's connection.")]
Config = Annotated[str | None, flag("FILE", "A YAML file of settings.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Import code from a model's or run's own folder.")
]
Pairs = Annotated[
    list[str] | None, flag("KEY=VALUE", "Any of `fedcausal list settings`; repeatable.", "--set")
]
