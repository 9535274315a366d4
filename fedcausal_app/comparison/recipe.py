"""What to compare, from flags or from a recipe's YAML."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedcausal_app.errors import InputError
from fedcausal_app.settings import Options
from fedcausal_app.settings.files import read_shipped
from fedcausal_app.settings.layers import flatten, merge, parse_pairs
from fedcausal_app.settings.values import Names, is_list, split_commas
from fedcausal_app.stored.files import user_path
from fedcausal_app.stored.yaml_files import read_yaml


def _rows(value: object) -> object:
    """A row is a method's name, or a mapping with a `name` and its own settings."""
    rows: list[object] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        names = [] if isinstance(item, Mapping) else split_commas(item)
        rows += [{"name": name, "method": name} for name in names] or [item]
    return rows


def _axes(value: object) -> object:
    if isinstance(value, str | list | tuple):
        return parse_pairs([value] if isinstance(value, str) else value)
    return flatten(value) if isinstance(value, Mapping) else value


def _values(values: object) -> tuple[str, ...]:
    """An axis's values. One that is a list itself stays one value, joined by commas."""
    texts: list[str] = []
    for value in values if is_list(values) else [values]:
        parts = split_commas(value)
        texts += [",".join(parts)] if is_list(value) else parts
    return tuple(dict.fromkeys(texts))


Axes = Annotated[
    dict[str, Annotated[tuple[str, ...], BeforeValidator(_values)]], BeforeValidator(_axes)
]


class Published(Options):
    """A paper's figures: for each row's name, a value for each of the `columns`."""

    columns: Names = ()
    rows: dict[str, list[float | None]] = Field(default={})  # in percent


class Recipe(Options):
    """The methods, targets, seeds and settings of one table. A file may hold several tables."""

    title: str = ""
    methods: Annotated[list[dict[str, Any]], BeforeValidator(_rows)] = Field(default=[])
    targets: Names = ()
    seeds: Names = ()
    settings: dict[str, Any] = Field(default={})
    grid: Axes = Field(default={})
    sweep: Axes = Field(default={})
    tune_on: Literal["all-seeds", "first-seed"] = "all-seeds"
    published: Published = Field(default_factory=Published)


def read_recipes(name: str) -> list[Recipe]:
    """The tables of a shipped recipe, or of a file."""
    is_file = name.lower().endswith((".yaml", ".yml")) or os.path.isfile(name)
    content = read_yaml(user_path(name)) if is_file else read_shipped("recipe", name)
    content.pop("description", None)
    tables = content.pop("tables", None) or [{}]
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"In {name}, 'tables' must be a list. Start each table with `- title:`.")
    common = parse_recipe(content)
    return [overridden(common, parse_recipe(table)) for table in tables]


def parse_recipe(values: Mapping[str, Any]) -> Recipe:
    """Validate one table's keys. A value of `None` counts as not given."""
    for key in values:
        if str(key).replace("_", "-") not in Recipe.describe():
            raise InputError(
                f"A recipe has no key {key!r}. Its keys are {', '.join(Recipe.describe())}; "
                "a run's settings go under 'settings'."
            )
    return Recipe.parse({key: value for key, value in values.items() if value is not None})


def overridden(recipe: Recipe, other: Recipe) -> Recipe:
    """`recipe`, overridden by what `other` sets. A setting that `other` fixes is not varied."""
    fixed = flatten(other.settings)
    update = {name: getattr(other, name) for name in other.model_fields_set}
    update["settings"] = merge([flatten(recipe.settings), fixed])
    taken = fixed.keys() | other.grid.keys() | other.sweep.keys()
    for name in ("grid", "sweep"):
        kept = {key: values for key, values in getattr(recipe, name).items() if key not in taken}
        update[name] = kept | getattr(other, name)
    if other.methods:  # naming one of the recipe's rows keeps that row's settings
        by_name = {row.get("name"): row for row in recipe.methods}
        update["methods"] = []
        for row in other.methods:
            is_only_a_name = row == {"name": row.get("name"), "method": row.get("name")}
            update["methods"].append(by_name.get(row["name"], row) if is_only_a_name else row)
    return recipe.model_copy(update=update)
