"""Published figures, for the rows whose settings are those of a paper's recipe."""

from collections.abc import Iterator, Sequence

from fedcausal_app.comparison.folders import protocol
from fedcausal_app.comparison.plan import Row, with_holdout
from fedcausal_app.comparison.recipe import Recipe, read_recipes
from fedcausal_app.comparison.summary import SPANS, Key, column
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.tables import ALL
from fedcausal_app.settings.files import shipped
from fedcausal_app.settings.layers import flatten, merge


def shipped_recipes() -> list[Recipe]:
    """The tables of every recipe that comes with the package."""
    return [recipe for name in shipped("recipe") for recipe in read_recipes(name)]


def published_figures(row: Row, recipes: Sequence[Recipe]) -> dict[Key, float]:
    """The papers' figures for this row, as fractions. A row that a grid tunes gets none."""
    if any(len(cell.candidates) > 1 for cell in row.cells):
        return {}
    runs = {cell.holdout: cell.first[0] for cell in row.cells}
    first = row.cells[0].first[0]
    ours = {protocol(run): name for name, run in runs.items()}
    by_key: dict[Key, float] = {}
    for recipe, given, figures in _rows_of(first.method, first.data, recipes):
        theirs = {protocol(with_holdout(given, name)): name for name in recipe.targets or [""]}
        for heading, value in figures.items():
            metric = "accuracy" if heading == "mean" else heading.replace("-", "_")
            if heading == "mean" or metric in SPANS:
                if theirs.keys() == ours.keys():
                    by_key.setdefault((ALL, metric), value)
                continue
            test = heading.partition(" (")[0]
            for key in theirs.keys() & ours.keys():
                is_tested = not theirs[key] or test in theirs[key].split("+")
                if is_tested and heading in (test, f"{test} ({theirs[key]})"):
                    by_key.setdefault((column(test, ours[key], list(runs)), "accuracy"), value)
    return by_key


def _rows_of(
    method: str, data: str, recipes: Sequence[Recipe]
) -> Iterator[tuple[Recipe, dict[str, object], dict[str, float]]]:
    """Each published row of this method and data: its recipe, its settings and its figures."""
    for recipe in recipes:
        for row in recipe.methods:
            fixed, headings = flatten(row), recipe.published.columns
            name = fixed.pop("name", fixed.get("method"))
            if name not in recipe.published.rows or fixed["method"].partition("+")[0] != method:
                continue
            if len(values := recipe.published.rows[name]) != len(headings):
                raise InputError(f"Give {name!r} one published figure, or null, for each column.")
            given = merge([recipe.settings, fixed])
            # Resolving another benchmark's name would warn of a folder that happens to have it.
            is_other = given.get("data") in set(shipped("card")) - {data}
            if not is_other and with_holdout(given, "").data == data:
                pairs = zip(headings, values, strict=True)
                yield recipe, given, {h: value / 100 for h, value in pairs if value is not None}
