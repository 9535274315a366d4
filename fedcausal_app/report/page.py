"""A report's content, and how it is written as an HTML page and as JSON."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from fedcausal_app.common.data_urls import data_url
from fedcausal_app.common.names import printable
from fedcausal_app.stored.files import atomic, write_json

if TYPE_CHECKING:  # matplotlib is slow to import, and `inspect` draws no chart
    from fedcausal_app.report.charts import Chart

_MARK = '<meta name="generator" content="fedcausal report, format 1">'


class Verdict(NamedTuple):
    """What the page opens with: a few plain sentences, and the next step with its command."""

    sentences: list[str]
    next_step: str = ""
    command: str = ""


class Fact(NamedTuple):
    """One tile at the top of the page: a label, a large value, and a line of detail."""

    label: str
    value: str
    detail: str = ""
    starts_row: bool = False  # the first fact always does


class PageTable(NamedTuple):
    """A table whose cells are already text."""

    title: str
    lines: list[list[str]]  # the first is the header


class Gallery(NamedTuple):
    """A row of small pictures."""

    title: str
    pictures: list[tuple[str, str]]  # each one's name and data URL


class CaptionedPicture(NamedTuple):
    """One picture with its caption."""

    name: str
    caption: str
    link: str  # its data URL


@dataclass
class Section:
    """A heading with its note, tables and charts. An empty one is left off the page."""

    title: str
    charts: list["Chart"] = field(default_factory=list)
    tables: list[PageTable] = field(default_factory=list)
    note: str = ""
    galleries: list[Gallery] = field(default_factory=list)
    cases: list[CaptionedPicture] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.charts or self.tables or self.note or self.galleries or self.cases)


@dataclass
class Page:
    """All that one report says."""

    title: str
    summary: str
    facts: list[Fact] = field(default_factory=list)  # the most important first
    warnings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    verdict: Verdict | None = None


def is_report(path: Path) -> bool:
    """Whether this page or file of numbers is one that `write_page` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(400)
    return _MARK.encode() in start or bool(re.match(rb'{\s*"format": \d+,\s*"facts": \[', start))


def render_page(page: Page) -> str:
    """The page as one HTML file, which loads nothing else."""
    sections = list(filter(None, page.sections))
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string(_TEMPLATE)
    return template.render(page=page, sections=sections, files=_files, mark=_MARK)


def write_page(page: Page, path: Path) -> None:
    """Write the page to `path`, and its numbers to the `.json` file beside it."""
    sections, html = page.sections, render_page(page)
    with atomic(path, durable=False) as scratch:
        scratch.write_text(html, encoding="utf-8")
    numbers = {
        "facts": [fact._asdict() for fact in page.facts],
        "verdict": page.verdict and page.verdict._asdict(),
        "warnings": page.warnings,
        "figures": {chart.title: chart.numbers for part in sections for chart in part.charts},
        "tables": {table.title: table.lines for part in sections for table in part.tables},
    }
    write_json(path.with_suffix(".json"), numbers)


def _files(chart: "Chart") -> dict[str, Any]:
    """A chart's file name, and a data URL for each kind of download."""
    contents = chart.render() | {"json": json.dumps(chart.numbers).encode()}
    types = {"svg": "image/svg+xml", "pdf": "application/pdf", "json": "application/json"}
    links = {kind: data_url(types[kind], content) for kind, content in contents.items()}
    return {"name": re.sub(r"[^a-z0-9]+", "-", chart.title.lower()).strip("-"), "links": links}


# In a Python file, because a Flower app bundle takes no HTML.
_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
{{ mark|safe }}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<style>
* { box-sizing: border-box; }
body { font: 16px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 68rem; margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; line-height: 1.2; margin: 0; }
h2 { font-size: 1.25rem; margin: 2.4rem 0 .8rem; border-top: 1px solid #d5dae1; padding-top: 1rem; }
h3, caption { font-size: 1rem; font-weight: 600; margin: 0 0 .2rem; text-align: left; }
p { margin: .3rem 0; }
.soft, dt, figcaption p { color: #505b6a; }
dl { display: grid; gap: .7rem; margin: 1.2rem 0;
  grid-template-columns: repeat(auto-fit, minmax(9.5rem, 1fr)); }
dl div { border: 1px solid #d5dae1; border-radius: .5rem; padding: .7rem .9rem; }
dl .lead { grid-column: 1 / span 2; border-color: #0072b2; background: #f0f7fb; }
dt, dd.soft, figcaption p, nav { font-size: .875rem; }
dd { margin: 0; }
dd.value { font-size: 1.6rem; font-weight: 650; }
dl .lead dd.value { font-size: 2.4rem; line-height: 1.15; }
.verdict p:first-child { font-size: 1.2rem; margin: .8rem 0; }
pre { white-space: pre-wrap; background: #f2f4f7; padding: .6rem .9rem; margin: .3rem 0; }
.warnings { border-left: .3rem solid #d55e00; background: #fdf4ec; padding: .6rem 1rem; }
.warnings ul { margin: 0; padding-left: 1.1rem; }
.charts { display: grid; gap: 1.8rem 2.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 24rem), 1fr)); }
figure { margin: 0; break-inside: avoid; }
img { width: 100%; height: auto; }
.gallery { margin-bottom: .8rem; }
.cases { display: grid; gap: 1rem; font-size: .875rem;
  grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr)); }
.gallery img { width: 7.6rem; border: 1px solid #d5dae1; }
a { color: #00609a; }
nav a { display: inline-block; padding: .3rem .7rem .3rem 0; }
.wide { overflow-x: auto; margin: 0 0 1.6rem; }
table { border-collapse: collapse; font-size: .875rem; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .7rem; text-align: right; border-bottom: 1px solid #e6e9ee; }
td, tbody th { white-space: nowrap; }
thead th { overflow-wrap: normal; vertical-align: bottom; }
th:first-child { text-align: left; padding-left: 0; }
tbody th { font-weight: 400; }
@media print {
  body { font-size: 10pt; padding: 0; }
  nav { display: none; }
  h2 { break-after: avoid; }
  .charts { grid-template-columns: 1fr 1fr; }
  .wide { overflow: visible; }
  table { font-size: 7pt; }
  th, td { padding: .15rem .25rem; white-space: normal; }
}
</style>
<title>{{ page.title }}</title>
</head>
<body>
<header>
<h1>{{ page.title }}</h1>
{% if page.verdict %}
<div class="verdict"><p>{{ page.verdict.sentences|join(" ") }}</p>
{% if page.verdict.command %}<p><strong>Next.</strong> {{ page.verdict.next_step }}</p>
<pre>{% for line in page.verdict.command.splitlines() %}{{ line }}
{% endfor %}</pre><p class="soft">Words in capitals stand for your own, as RUN does for the run's
folder.</p>{% endif %}</div>
{% else %}<p class="soft">{{ page.summary }}</p>{% endif %}
<dl>
{% for fact in page.facts %}
<div{% if loop.first or fact.starts_row %} class="lead"{% endif %}>
<dt>{{ fact.label }}</dt><dd class="value">{{ fact.value }}</dd>
<dd class="soft">{{ fact.detail }}</dd></div>
{% endfor %}
</dl>
{% if page.warnings %}
<div class="warnings"><h3>Warnings</h3>
<ul>{% for warning in page.warnings %}<li>{{ warning }}</li>{% endfor %}</ul></div>
{% endif %}
{% if page.verdict %}<p class="soft">{{ page.summary }}</p>{% endif %}
<nav>{% for s in sections %}<a href="#part-{{ loop.index }}">{{ s.title }}</a>{% endfor %}</nav>
</header>
<main>
{% for section in sections %}
<h2 id="part-{{ loop.index }}">{{ section.title }}</h2>
{% if section.note %}<p class="soft">{{ section.note }}</p>{% endif %}
{% for table in section.tables %}
<div class="wide" tabindex="0"><table><caption>{{ table.title }}</caption>
<thead><tr>{% for cell in table.lines[0] %}<th>{{ cell }}</th>{% endfor %}</tr></thead>
<tbody>{% for line in table.lines[1:] %}
<tr><th>{{ line[0] }}</th>{% for cell in line[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</tbody></table></div>
{% endfor %}
{% for gallery in section.galleries %}
<figure class="gallery"><figcaption><h3>{{ gallery.title }}</h3></figcaption>
{% for name, link in gallery.pictures %}<img alt="{{ name }}" title="{{ name }}" src="{{ link }}">
{% endfor %}</figure>
{% endfor %}
<div class="cases">{% for case in section.cases %}
<figure><img alt="{{ case.name }}" src="{{ case.link }}">
<figcaption>{{ case.caption }}<br><span class="soft">{{ case.name }}</span></figcaption></figure>
{% endfor %}</div>
<div class="charts">
{% for chart in section.charts %}{% set file = files(chart) %}
<figure><figcaption><h3>{{ chart.title }}</h3><p>{{ chart.how }}</p></figcaption>
<img alt="{{ chart.title }}" src="{{ file.links.svg|safe }}">
<nav>Save as {% for kind, link in file.links.items() %}
<a download="{{ file.name }}.{{ kind }}" href="{{ link|safe }}">{{ kind|upper }}</a>
{% endfor %}</nav></figure>
{% endfor %}
</div>
{% endfor %}
</main>
</body>
</html>
"""
