"""Turn a recipe into runs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from fedcausal_app.comparison.folders import RunFolders
from fedcausal_app.comparison.listing import DataListing
from fedcausal_app.comparison.recipe import Recipe
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import flatten, merge
from fedcausal_app.settings.schema import REFERENCE_METHODS, Privacy

# With these, the validation images or their meaning differ, so scores cannot be set side by side.
_NOT_TUNABLE = {"data", "domains", "validation-share", "test-share", "duplicates", "source-p"}
_NOT_TUNABLE |= {"images-per-domain", "dirichlet", "classes-per-client", "clients-per-domain"}
_NOT_TUNABLE |= {"clients", "test-p", "severity", "adapt", "select-by", "alone"}
_OWN_FLAGS = {"method": "--methods", "target": "--target", "seed": "--seeds", "out": "--out"}


@dataclass(frozen=True)
class Cell:
    """One row with one set of targets. `candidates` maps each grid point to its seeds' runs."""

    holdout: str  # the targets, joined by +
    candidates: dict[str, list[Settings]]

    @property
    def first(self) -> list[Settings]:
        """The runs of the grid's first point, which is the only one if there is no grid."""
        return next(iter(self.candidates.values()))


@dataclass(frozen=True)
class Row:
    """One method with its settings, and a cell for each set of targets."""

    label: str
    cells: list[Cell]


@dataclass(frozen=True)
class Table:
    """All the runs that one recipe asks for, by row."""

    title: str
    recipe: Recipe
    rows: list[Row]

    def runs(self) -> Iterator[Settings]:
        """Every run, at every point of the grid. Rows may share a run."""
        for row in self.rows:
            for cell in row.cells:
                for seeds in cell.candidates.values():
                    yield from seeds


def plan_table(recipe: Recipe, folders: RunFolders, listing: DataListing) -> Table:
    """Check the recipe, and resolve the settings and the folder of each of its runs."""
    _check(recipe)
    rows: dict[str, Row] = {}
    for row in recipe.methods:
        fixed = flatten(row)
        name = str(fixed.pop("name", fixed.get("method", "")))
        if "method" not in fixed:
            raise InputError(f"The row {name!r} names no method. Give it `method: NAME`.")
        own_recipe = _without_other_methods_keys(recipe, fixed)
        base = merge([own_recipe.settings, fixed])
        for swept in _points(own_recipe.sweep, base, fixed):
            label = ", ".join(filter(None, [name, _spell(swept)]))
            given = merge([base, swept])
            holdouts = _holdouts(recipe, given, listing)
            cells = [
                _cell(own_recipe, given, fixed, holdout, folders, listing) for holdout in holdouts
            ]
            if rows.setdefault(label, Row(label, cells)).cells != cells:
                raise InputError(f"Two rows are called {label!r}. Give each its own `name`.")
    planned = list(rows.values())
    return Table(recipe.title or Path(planned[0].cells[0].first[0].data).name, recipe, planned)


def _without_other_methods_keys(recipe: Recipe, row: Mapping[str, Any]) -> Recipe:
    """The recipe as it holds for one row. Only a user's method itself knows its keys."""

    def prefixes(row: Mapping[str, Any]) -> set[str]:
        given = merge([recipe.settings, flatten(row)])
        method = given.get("base-method" if given["method"] in REFERENCE_METHODS else "method")
        name = str(method).partition("+")[0]
        return {f"{registry.load(name).name}."} if ":" in name else set()

    named = [other for other in recipe.methods if "method" in other]
    built_in = {f"{name}." for name in registry.METHODS}
    foreign = tuple(set().union(*map(prefixes, named)) - prefixes(row) - built_in)
    parts = {"settings": recipe.settings, "grid": recipe.grid, "sweep": recipe.sweep}
    return recipe.model_copy(
        update={
            name: {key: value for key, value in part.items() if not key.startswith(foreign)}
            for name, part in parts.items()
        }
    )


def with_holdout(given: Mapping[str, Any], holdout: str) -> Settings:
    """Resolve the `given` settings with the targets that `holdout` names."""
    return resolve({**given, "target": holdout.split("+") if holdout else None})


def _check(recipe: Recipe) -> None:
    if not recipe.methods:
        raise InputError("Say what to compare: --methods fedavg,feduni or --recipe NAME.")
    for key, flag in _OWN_FLAGS.items():
        if any(key in keys for keys in (recipe.grid, recipe.sweep, recipe.settings)):
            raise InputError(f"In a comparison, {key!r} is not a setting. Use {flag}.")
    if refused := recipe.grid.keys() & _NOT_TUNABLE:
        raise InputError(
            f"Source validation cannot choose {min(refused)!r}, which changes what is scored. "
            "Use --sweep, for a row for each value."
        )
    for key in (*recipe.grid, *recipe.sweep):
        if sum(key in keys for keys in (recipe.grid, recipe.sweep, recipe.settings)) > 1:
            raise InputError(f"{key!r} is given twice. Fix it, tune it or sweep it.")


def _points(
    axes: Mapping[str, tuple[str, ...]], given: Mapping[str, Any], fixed: Mapping[str, Any]
) -> list[dict[str, str]]:
    """Every combination of the axes that apply to this method and that its row has not `fixed`."""
    if not axes:
        return [{}]
    for key, values in axes.items():
        if not values:
            raise InputError(f"{key!r} has no values. Write {key}=A,B.")
    first = {key: values[0] for key, values in axes.items() if key not in fixed}
    options = registry.create(resolve(merge([dict(given), first]))).flat_options()
    common = Settings.describe() | Privacy.describe("dp.")
    keys = [key for key in first if key in options or key in common]
    combinations = product(*(axes[key] for key in keys))
    return [dict(zip(keys, values, strict=True)) for values in combinations]


def _holdouts(recipe: Recipe, given: Mapping[str, Any], listing: DataListing) -> list[str]:
    holdouts: list[str] = []
    for name in recipe.targets:
        holdouts += listing.domains(resolve(given)) if name == "each" else [name]
    return list(dict.fromkeys(holdouts)) or [""]


def _cell(
    recipe: Recipe,
    given: dict[str, Any],
    fixed: dict[str, Any],
    holdout: str,
    folders: RunFolders,
    listing: DataListing,
) -> Cell:
    def run(point: dict[str, str], seed: str) -> Settings:
        settings = with_holdout(merge([given, point, {"seed": seed}]), holdout)
        words = [settings.method, Path(settings.data).name, holdout, f"seed{settings.seed}"]
        name = re.sub(r"[^A-Za-z0-9_+-]+", "-", "-".join(filter(None, words)))[:100]
        data = listing.snapshot(settings)
        return folders.place(settings, name, data.fingerprint if data else None)

    candidates = {}
    for point in _points(recipe.grid, given, fixed):
        runs = [run(point, seed) for seed in recipe.seeds or ["0"]]
        if point and runs[0].dp:
            raise InputError("'dp.epsilon' withholds the scores that --grid needs. Use --sweep.")
        candidates[_spell(point)] = list({settings.out: settings for settings in runs}.values())
    return Cell(holdout, candidates)


def _spell(point: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())
