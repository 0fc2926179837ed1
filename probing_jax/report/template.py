"""The report's Jinja templates. Every value in them is escaped."""

from typing import Any

import jinja2

_MACROS = """\
{% macro media(uri, name) %}
{% if uri.startswith("data:audio/") %}<audio controls src="{{ uri }}" aria-label="{{ name }}"></audio>
{% elif uri.startswith("data:image/") %}<img src="{{ uri }}" alt="{{ name }}">{% endif %}
{% endmacro %}
{% macro overlay(text) %}
<figure class="{{ text.preview[5:10] }}"><div class="pair">{{ media(text.preview, text.about) }}<div class="overlay">
{% if text.preview.startswith("data:image/") %}{{ media(text.preview, "") }}{% endif %}
<svg viewBox="0 0 100 100" preserveAspectRatio="none">{% for each in text.boxes %}
<rect x="{{ each.box[0] }}" y="{{ each.box[1] }}" width="{{ each.box[2] }}" height="{{ each.box[3] }}"
 fill="{{ each.colour }}"><title>{{ each.title }}</title></rect>{% endfor %}</svg></div></div>
<figcaption>{{ text.about }}</figcaption></figure>
{% endmacro %}
{% macro table(frame) %}
<div class="scroll"><table>
<thead><tr>{% for name in frame.columns %}<th scope="col">{{ name }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in frame.to_numpy() %}<tr>{% for cell in row %}
{% if cell.uri is defined %}<td class="preview">{{ media(cell.uri, cell.name) }}{{ cell.name }}</td>{% else %}
<td{% if cell | string | length > 48 %} class="long"{% endif %}>{{ cell }}</td>{% endif %}{% endfor %}</tr>
{% endfor %}
</tbody></table></div>
{% endmacro %}
{% macro some(items, shown, tag) %}
{% for item in items[:shown] %}<{{ tag }}>{{ item }}</{{ tag }}>{% endfor %}
{% if items[shown:] %}
<{{ tag }}><details><summary>{{ items[shown:] | length }} more</summary>
{% for item in items[shown:] %}<p>{{ item }}</p>{% endfor %}
</details></{{ tag }}>
{% endif %}
{% endmacro %}
{% macro opening() %}
{% if headline %}
<dl id="answer">
{% for question, text in headline.items() %}<dt><b>{{ question }}</b></dt><dd>{{ text }}</dd>{% endfor %}
</dl>
{% endif %}
{% if summary | length > 16 %}
<details><summary>Every probe at its best layer ({{ summary | length }} rows)</summary>{{ table(summary) }}</details>
{% elif summary | length %}{{ table(summary) }}{% endif %}
{% if footnotes %}<p class="note">{{ footnotes | join(" ") }}</p>{% endif %}
<dl>
<dt><b>What weakens this?</b></dt>
<dd>{% if caveats %}<ul>{{ some(caveats, 8, "li") }}</ul>
{% else %}Nothing that this run checked. That a probe can read a concept does not show that the model uses it.
{% endif %}</dd>
{% for question, paragraphs in further.items() %}
<dt><b>{{ question }}</b></dt>{{ some(paragraphs, 3, "dd") }}{% endfor %}
</dl>
{% endmacro %}
{% macro tokens(blocks) %}
{% for block in blocks %}
<h3>{{ block.title }}</h3>
<p class="note">Orange {{ block.parts }} score above zero and blue ones below, in full colour from {{ block.scale }}.
Point at one for its score.</p>
<div class="overlays">{% for text in block.texts if text.preview %}{{ overlay(text) }}{% endfor %}</div>
{% for text in block.texts if not text.preview %}
<p class="note">{{ text.about }}</p>
<p class="tokens" dir="auto">{% for token, score, colour in text.tokens %}
<span style="background: {{ colour }}" title="{{ score }}">{{ token }}</span>{% endfor %}</p>
{% endfor %}
{% endfor %}
{% endmacro %}
{% macro head(title) %}
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 62rem; margin: 0 auto;
  padding: 1rem 1rem 4rem; overflow-wrap: break-word; }
h1 { font-size: 1.4rem; line-height: 1.25; }
h2 { font-size: 1.15rem; margin: 2rem 0 .25rem; padding-top: 1rem; border-top: 1px solid #d8dee4; }
h3 { font-size: .95rem; margin: 1rem 0 0; }
#answer { background: #f3f7fa; border-left: 4px solid #0072b2; padding: .25rem 1rem 1rem; }
dt { margin-top: .8rem; }
dd { margin: .15rem 0 0; }
ul { margin: 0; padding-left: 1.2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums; margin: .5rem 0; }
th, td { text-align: left; vertical-align: top; padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #d8dee4; }
th { vertical-align: bottom; }
td { white-space: nowrap; }
td.long { white-space: normal; min-width: 14rem; overflow-wrap: anywhere; }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(27rem, 100%), 1fr)); gap: 0 2rem; }
figure { margin: 1rem 0; }
img { width: 100%; height: auto; }
.preview img { width: auto; height: 4rem; }
.preview img, audio { vertical-align: middle; margin-right: .6rem; }
audio { height: 2rem; max-width: 100%; }
.overlays { display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 0 1.5rem; }
.image .pair { display: grid; grid-template-columns: 1fr 1fr; gap: .3rem; align-items: start; }
.overlay { position: relative; }
.audio .overlay { height: 1.5rem; outline: 1px solid #d8dee4; margin: .3rem 0; }
.overlay img { display: block; filter: grayscale(1); }
.overlay svg { position: absolute; inset: 0; width: 100%; height: 100%; shape-rendering: crispEdges; }
.image svg { opacity: .8; }
.tokens { white-space: pre-wrap; overflow-wrap: anywhere; margin: -.8rem 0 1rem; }
.note, figcaption, nav { color: #515a64; font-size: .875rem; }
nav a { color: #0062a0; margin-right: 1rem; display: inline-block; }
summary { cursor: pointer; color: #0062a0; }
@media (max-width: 40rem) {
  body { font-size: 15px; padding: .5rem .6rem 3rem; }
  h1 { font-size: 1.15rem; }
  #answer { padding: .1rem .6rem .6rem; }
  table { font-size: .72rem; }
  th, td { padding-right: .45rem; white-space: normal; }
  td.long { min-width: 8rem; }
}
</style>
<h1>{{ title }}</h1>
{% endmacro %}
"""

FRAGMENT = "<div>{{ opening() }}</div>"

SHADED_PAGE = '{{ head("Scores by token") }}{{ tokens(shaded) }}'

PAGE = """\
{% macro figures(images) %}
<div class="figures">{% for image in images %}
<figure><img src="data:image/png;base64,{{ image.png }}" alt="{{ image.chart.title }}">
<figcaption>{{ image.caption }} <i>figures/{{ image.name }}</i></figcaption></figure>
{% endfor %}</div>
{% endmacro %}
{% macro tables(members) %}
{% for each in members %}
{% if each.title %}<h3>{{ each.title }}</h3>{% endif %}{{ table(each.cells) }}
{% if each.note %}<p class="note">{{ each.note }}</p>{% endif %}
{% endfor %}
{% endmacro %}
{{ head("Probing report" ~ (": " ~ subject if subject else "")) }}
{{ opening() }}
<nav>{% for section in sections %}<a href="#{{ section.anchor }}">{{ section.title }}</a>{% endfor %}</nav>
{% for section in sections %}
<h2 id="{{ section.anchor }}">{{ section.title }}</h2>
{{ tables(section.tables[:2]) }}{{ figures(section.images) }}
{% if section.tables[2:] or section.more_images %}
<details><summary>{{ section.tables[2:] | length + section.more_images | length }} more</summary>
{{ tables(section.tables[2:]) }}{{ figures(section.more_images) }}
</details>
{% endif %}
{% endfor %}
{% if parsed %}
<h2>Trees</h2>
<details id="trees"><summary>Held-out sentences with their arcs. They come from the data, and may offend. Show them.
</summary><p class="note">True arcs are above the words and predicted ones below. A dashed arc is not on the other side.
Punctuation has none. The sentences range from the best parsed to the worst.</p>
{% for title, drawings in parsed %}<h3>{{ title }}</h3>
{% for each in drawings %}<p class="note">{{ each.about }}</p>
<div class="scroll"><svg role="img" width="{{ each.width }}" height="{{ each.height }}" font-family="monospace"
 font-size="13" text-anchor="middle">
{% for x, word in each.words %}<text x="{{ x }}" y="{{ each.baseline }}">{{ word }}</text>{% endfor %}
{% for path, shared in each.arcs %}<path d="{{ path }}" fill="none" stroke-width="1.3"
 {% if shared %}stroke="#0072b2"{% else %}stroke="#d55e00" stroke-dasharray="4 3"{% endif %}/>{% endfor %}
</svg></div>
{% endfor %}{% endfor %}
</details>
{% endif %}
{% for title, summary, members, shaded in folded if members or shaded %}
<h2>{{ title }}</h2>
<details id="{{ title.split()[-1] | lower }}"><summary>{{ summary }}</summary>
{{ tables(members) }}{{ tokens(shaded) }}</details>
{% endfor %}
"""


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(_MACROS + template).render(**values)
