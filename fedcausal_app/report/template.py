"""The page's Jinja template. It is in a Python file because a Flower app bundle takes no HTML."""

MARK = '<meta name="generator" content="fedcausal report, format 1">'

TEMPLATE = """<!doctype html>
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
.warnings { border-left: .3rem solid #d55e00; background: #fdf4ec; padding: .6rem 1rem; }
.warnings ul { margin: 0; padding-left: 1.1rem; }
.charts { display: grid; gap: 1.8rem 2.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 24rem), 1fr)); }
figure { margin: 0; break-inside: avoid; }
img { width: 100%; height: auto; }
.gallery { margin-bottom: .8rem; }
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
<p class="soft">{{ page.summary }}</p>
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
<nav>{% for one in sections %}<a href="#part-{{ loop.index }}">{{ one.title }}</a>{% endfor %}</nav>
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
