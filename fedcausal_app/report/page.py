"""A report's content, and how it is written as an HTML page and as JSON."""

import base64
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from fedcausal_app.common.names import printable
from fedcausal_app.report.charts import Chart
from fedcausal_app.report.template import MARK, TEMPLATE
from fedcausal_app.stored.files import atomic, write_json


class Fact(NamedTuple):
    """One tile at the top of the page: a label, a large value, and a line of detail."""

    label: str
    value: str
    detail: str = ""
    starts_row: bool = False  # the first fact always does


class Table(NamedTuple):
    """A table whose cells are already text."""

    title: str
    lines: list[list[str]]  # the first is the header


class Gallery(NamedTuple):
    """A row of small pictures."""

    title: str
    pictures: list[tuple[str, str]]  # each one's name and data URL


@dataclass
class Section:
    """A heading with its note, tables and charts. An empty one is left off the page."""

    title: str
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    note: str = ""
    galleries: list[Gallery] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.charts or self.tables or self.note or self.galleries)


@dataclass
class Page:
    """All that one report says."""

    title: str
    summary: str
    facts: list[Fact] = field(default_factory=list)  # the most important first
    warnings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)


def is_report(path: Path) -> bool:
    """Whether this page or file of numbers is one that `write_page` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(400)
    return MARK.encode() in start or bool(re.match(rb'{\s*"format": \d+,\s*"facts": \[', start))


def render_page(page: Page) -> str:
    """The page as one HTML file, which loads nothing else."""
    sections = list(filter(None, page.sections))
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string(TEMPLATE)
    return template.render(page=page, sections=sections, files=_files, mark=MARK)


def write_page(page: Page, path: Path) -> None:
    """Write the page to `path`, and its numbers to the `.json` file beside it."""
    sections, html = page.sections, render_page(page)
    with atomic(path, durable=False) as scratch:
        scratch.write_text(html, encoding="utf-8")
    numbers = {
        "facts": [fact._asdict() for fact in page.facts],
        "warnings": page.warnings,
        "figures": {chart.title: chart.numbers for one in sections for chart in one.charts},
        "tables": {table.title: table.lines for one in sections for table in one.tables},
    }
    write_json(path.with_suffix(".json"), numbers)


def _files(chart: Chart) -> dict[str, Any]:
    """A chart's file name, and a data URL for each kind of download."""
    contents = chart.render() | {"json": json.dumps(chart.numbers).encode()}
    types = {"svg": "image/svg+xml", "pdf": "application/pdf", "json": "application/json"}
    links = {
        k: f"data:{types[k]};base64,{base64.b64encode(raw).decode()}" for k, raw in contents.items()
    }
    return {"name": re.sub(r"[^a-z0-9]+", "-", chart.title.lower()).strip("-"), "links": links}
