"""Turn a recipe into runs. A run's folder is named by all that decides its result."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from fedcausal_app.common.names import name_key
from fedcausal_app.comparison.recipe import Recipe
from fedcausal_app.comparison.survey import Survey
from fedcausal_app.compatibility import FIRST
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.planning.presets import resolve
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import flatten, merge
from fedcausal_app.settings.schema import IF_TUNED, REFERENCE_METHODS, Privacy
from fedcausal_app.stored.files import json_sha256

# With these, the validation images or their meaning differ, so scores cannot be set side by side.
_NOT_TUNABLE = {"data", "domains", "validation-share", "test-share", "duplicates", "source-p"}
_NOT_TUNABLE |= {"images-per-domain", "dirichlet", "classes-per-client", "clients-per-domain"}
_NOT_TUNABLE |= {"clients", "test-p", "severity", "adapt", "select-by", "alone"}
_OWN_FLAGS = {"method": "--methods", "target": "--target", "seed": "--seeds", "out": "--out"}
_NO_EFFECT = ("out", "engine", "preset", "report", "report-images", "tensorboard")
_EARLIER_DEFAULTS: dict[str, Any] = {"compatibility": FIRST, "select-by": "accuracy"}
_EARLIER_DEFAULTS |= {"secure-aggregation": False, "quorum": 0.5}
_HARDWARE = ("device", "precision", "threads", "deterministic", "profile")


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


def plan_table(recipe: Recipe, out: Path, survey: Survey) -> Table:
    """Check the recipe, and resolve the settings and the folder of each of its runs."""
    _check(recipe)
    rows: dict[str, Row] = {}
    for row in recipe.methods:
        own = flatten(row)
        name = str(own.pop("name", own.get("method", "")))
        if "method" not in own:
            raise InputError(f"The row {name!r} names no method. Give it `method: NAME`.")
        own_recipe = _without_other_methods_keys(recipe, own)
        base = merge([own_recipe.settings, own])
        for swept in _points(own_recipe.sweep, base, own):
            label = ", ".join(filter(None, [name, _spell(swept)]))
            given = merge([base, swept])
            holdouts = _holdouts(recipe, given, survey)
            cells = [_cell(own_recipe, given, own, holdout, out, survey) for holdout in holdouts]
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


def identity(settings: Settings) -> dict[str, Any]:
    """The settings that can change a run's result, without those that have their defaults.

    A later release's new settings therefore leave it as it is.
    """
    method = registry.create(settings)
    values = settings.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    for owner in (method, method.server_rule):
        values[f"{owner.name}."] = owner.options.model_dump(mode="json", exclude_defaults=True)
    # Earlier releases left out what were then the defaults, and their runs must keep their names.
    values["compatibility"] = settings.compatibility
    for key, old in _EARLIER_DEFAULTS.items():
        if values.get(key) == old:
            del values[key]
    values[f"{IF_TUNED}."] = settings.options_of(IF_TUNED)
    if dp := method.settings.dp:
        values["dp."] = dp.model_dump(mode="json") | {"classes": values.pop("classes", [])}
    values["target"] = sorted(map(name_key, settings.target))
    return {k: v for k, v in sorted(values.items()) if v != {} and k not in _NO_EFFECT}


def protocol(settings: Settings) -> str:
    """A hash that is the same for runs that differ only in seed, hardware and release."""
    ignored = ("seed", "compatibility", *_HARDWARE)
    return json_sha256({k: v for k, v in identity(settings).items() if k not in ignored})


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


def _holdouts(recipe: Recipe, given: Mapping[str, Any], survey: Survey) -> list[str]:
    found: list[str] = []
    for name in recipe.targets:
        found += survey.domains(resolve(given)) if name == "each" else [name]
    return list(dict.fromkeys(found)) or [""]


def _cell(
    recipe: Recipe,
    given: dict[str, Any],
    fixed: dict[str, Any],
    holdout: str,
    out: Path,
    survey: Survey,
) -> Cell:
    def run(point: dict[str, str], seed: str) -> Settings:
        settings = with_holdout(merge([given, point, {"seed": seed}]), holdout)
        words = [settings.method, Path(settings.data).name, holdout, f"seed{settings.seed}"]
        name = re.sub(r"[^A-Za-z0-9_+-]+", "-", "-".join(filter(None, words)))[:100]
        data = survey.snapshot(settings)
        key = json_sha256([identity(settings), data.fingerprint if data else None])[:10]
        return settings.model_copy(update={"out": str(out / "runs" / f"{name}-{key}")})

    candidates = {}
    for point in _points(recipe.grid, given, fixed):
        runs = [run(point, seed) for seed in recipe.seeds or ["0"]]
        if point and runs[0].dp:
            raise InputError("'dp.epsilon' withholds the scores that --grid needs. Use --sweep.")
        candidates[_spell(point)] = list({one.out: one for one in runs}.values())
    return Cell(holdout, candidates)


def _spell(point: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())
