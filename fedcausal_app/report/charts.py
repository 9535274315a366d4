"""The kinds of chart. Each holds its numbers, and is drawn from them alone."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedcausal_app.common.names import printable
from fedcausal_app.evaluation.intervals import Estimate
from fedcausal_app.evaluation.runs import Curve

# Okabe and Ito's colours, which most colour-blind eyes tell apart. Shapes differ too.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS, _DASHES, _HATCHES = "os^Dv<>PX*hp", ("-", "--", ":", "-."), ("", "////", "....", "xx")
_STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,  # a name with $ in it stays text
    "svg.hashsalt": "fedcausal",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "hatch.color": "white",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_WIDTH, _LONGEST_NAME = 4.8, 26  # inches, characters

Series = Mapping[str, Curve]


@dataclass(frozen=True)
class Chart:
    """One figure: its caption, the numbers for `report.json`, and a function that draws it."""

    title: str
    how: str  # how to read it
    numbers: Mapping[str, Any]
    draw: Callable[[Axes], None]
    height: float = 3.2

    def render(self) -> dict[str, bytes]:
        """The figure's files, under the keys `svg` and `pdf`."""
        files = {}
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            figure = Figure((_WIDTH, self.height), dpi=72, layout="constrained")
            self.draw(figure.subplots())
            figure.draw_without_rendering()
            figure.set_layout_engine("none")  # the layout holds for both files
            for kind, stamp in (("svg", "Date"), ("pdf", "CreationDate")):
                file = io.BytesIO()
                figure.savefig(file, format=kind, metadata={stamp: None})
                files[kind] = file.getvalue()
        return files


def cut_note(shown: int, of: int, what: str) -> str:
    """A sentence to append to a caption if only some things are drawn. Otherwise empty."""
    return f" Only {shown} of {of} {what} are drawn." if of > shown else ""


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_NAME else f"{name[:15]}…{name[-10:]}"


def _number(value: float) -> str:
    return f"{value:,.3g}" if value < 1e3 else f"{value:,.0f}"


def _style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def _legend(axes: Axes, handles: Sequence[Any], names: Sequence[str]) -> None:
    if len(names) > 1:
        labels = map(_short, names)
        axes.figure.legend(handles, labels, loc="outside lower center", ncols=_columns(names))


def _columns(names: Sequence[str]) -> int:
    fitting = 56 // (max(len(_short(name)) for name in names) + 7)
    return min(max(fitting, 2 if len(names) > 6 else 1), len(names))


def _legend_height(names: Sequence[str]) -> float:
    return 0.2 * math.ceil(len(names) / _columns(names)) if len(names) > 1 else 0


def lines(
    title: str, how: str, series: Series, x: str, y: str, percent: str = "y", diagonal: bool = False
) -> Chart:
    """A line for each series. `x` and `y` label the axes; `percent` says which hold fractions."""

    def draw(axes: Axes) -> None:
        handles = []
        for index, (xs, ys) in enumerate(series.values()):
            every = (index % 3, len(xs) // 8) if len(xs) > 24 else 1
            style = _style(index)
            style |= {"linestyle": _DASHES[index % len(_DASHES)], "markevery": every}
            handles += axes.plot(xs, ys, markersize=4, linewidth=1.4, **style)
        if diagonal:
            axes.plot([0, 1], [0, 1], color="#999999", linewidth=0.8, zorder=0)
        axes.set(xlabel=x, ylabel=y)
        for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
            axis.set_major_locator(MaxNLocator(5, integer=axis.get_label_text() == "Round"))
            if name in percent:
                axis.set_major_formatter(PercentFormatter(1))
        if not percent:
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        _legend(axes, handles, list(series))

    numbers = {name: {x: list(xs), y: list(ys)} for name, (xs, ys) in series.items()}
    return Chart(title, how, numbers, draw, 3 + _legend_height(list(series)))


def bars(
    title: str,
    how: str,
    groups: Mapping[str, Mapping[str, float]],
    unit: str,
    percent: bool = True,
    spans: Mapping[str, tuple[float, float]] | None = None,
) -> Chart:
    """A row of bars for each group. If each group has one bar, `spans` may give its interval."""
    kinds = list(dict.fromkeys(kind for values in groups.values() for kind in values))

    def draw(axes: Axes) -> None:
        handles = []
        thickness = 0.8 / len(kinds)
        for index, kind in enumerate(kinds):
            cells = [
                (row, group[kind]) for row, group in enumerate(groups.values()) if kind in group
            ]
            rows, values = np.array(cells).T
            reach = np.abs(np.array(list(spans.values())).T - values) if spans else None
            style = {"color": _style(index)["color"], "hatch": _HATCHES[index % len(_HATCHES)]}
            rows += (index + 0.5) * thickness - 0.4
            handles.append(axes.barh(rows, values, thickness, xerr=reach, **style))
            texts = [f"{value:.1%}" if percent else _number(value) for value in values]
            axes.bar_label(handles[-1], texts, padding=3, fontsize=9)
        axes.set_yticks(range(len(groups)), list(map(_short, groups)))
        axes.set(xlabel=unit, ylim=(len(groups) - 0.5, -0.5))
        axes.set_xlim(0, 1.18 * axes.get_xlim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(4))
        if percent:
            last = min(1, axes.get_xlim()[1])
            axes.set_xticks([tick for tick in axes.get_xticks() if tick <= last])
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        _legend(axes, handles, kinds)

    height = 0.8 + len(groups) * (0.1 + 0.2 * len(kinds)) + _legend_height(kinds)
    return Chart(title, how, {"values": groups, "intervals": spans}, draw, height)


def whiskers(title: str, how: str, estimates: Mapping[str, Estimate], unit: str, key: str) -> Chart:
    """A bar for each estimate, with its interval. `key` names the bars' values in the numbers."""
    values = {name: {key: score.value} for name, score in estimates.items()}
    spans = {name: (score.low, score.high) for name, score in estimates.items()}
    return bars(title, how, values, unit, spans=spans)


def heatmap(
    title: str,
    how: str,
    rows: Sequence[str],
    columns: Sequence[str],
    values: Sequence[Sequence[float]],
    by_row: bool = False,
) -> Chart:
    """A shaded matrix of cosines, or with `by_row` of counts, shaded by their share of the row."""

    def draw(axes: Axes) -> None:
        cells = np.array(values, np.float64)
        shades = cells / cells.sum(axis=1, keepdims=True).clip(1) if by_row else cells
        # Cosines that are all nearly 1 must not look different.
        span = Normalize(0, shades.max() or 1) if by_row else Normalize(min(shades.min(), 0.9), 1)
        image = axes.imshow(shades, "cividis", span, aspect="auto", interpolation="none")
        axes.spines[:].set_visible(False)
        for axis, names in ((axes.yaxis, rows), (axes.xaxis, columns)):
            step = math.ceil(len(names) / 22)
            axis.set_ticks(range(0, len(names), step), list(map(_short, names[::step])), fontsize=9)
        if sum(len(_short(name)) + 2 for name in columns) > 40:
            axes.tick_params("x", labelrotation=90)
        if max(cells.shape) > 10:
            axes.figure.colorbar(image)
            return
        for (row, column), value in np.ndenumerate(cells):
            colour = "black" if float(span(shades[row, column])) > 0.55 else "white"
            text = f"{value:.0f}" if by_row else f"{value:.3f}"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)

    numbers = {"rows": rows, "columns": columns, "values": values}
    return Chart(title, how, numbers, draw, 1.4 + 0.3 * min(len(rows), 11))


def scatter(title: str, how: str, series: Series, x: str = "", y: str = "") -> Chart:
    """Points for each series. Without the labels `x` and `y` it has no axes, as suits t-SNE."""

    def draw(axes: Axes) -> None:
        handles = [
            axes.scatter(xs, ys, 40 if x else 14, linewidths=0, **_style(index))
            for index, (xs, ys) in enumerate(series.values())
        ]
        axes.set(xlabel=x, ylabel=y)
        if x:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set_axis_off()
        _legend(axes, handles, list(series))

    numbers = {name: {x or "x": list(xs), y or "y": list(ys)} for name, (xs, ys) in series.items()}
    return Chart(title, how, numbers, draw, 3.2 + _legend_height(list(series)))


def pictures(title: str, how: str, rows: Sequence[Any], captions: Sequence[str]) -> Chart:
    """A grid of images. Each row is uint8 as (image, 3, size, size); each column has a caption."""

    def draw(axes: Axes) -> None:
        size = rows[0].shape[-1]
        gap = max(size // 24, 1)
        framed = np.pad(np.stack(rows), [(0, 0)] * 3 + [(gap, gap)] * 2, constant_values=255)
        sheet = np.vstack([np.hstack(row.transpose(0, 2, 3, 1)) for row in framed])
        axes.imshow(sheet, interpolation="none")
        places = (np.arange(len(captions)) + 0.5) * (size + 2 * gap) - 0.5
        axes.set_xticks(places, [printable(caption)[:12] for caption in captions], fontsize=8)
        axes.set_yticks([])
        axes.spines[:].set_visible(False)

    height = 0.4 + _WIDTH / max(len(captions), 4) * len(rows)
    return Chart(title, how, {"captions": captions}, draw, height)
