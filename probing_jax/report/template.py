"""The report's Jinja templates. Every value in them is escaped."""

MACROS = """\
{% macro table(frame) %}
<div class="scroll"><table>
<thead><tr>{% for name in frame.columns %}<th scope="col">{{ name }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in frame.to_numpy() %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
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
<dl id="answer">
{% for question, paragraphs in answer.items() %}
<dt><b>{{ question }}</b></dt>{{ some(paragraphs, 4, "dd") }}{% endfor %}
<dt><b>What weakens this?</b></dt>
<dd>{% if caveats %}<ul>{{ some(caveats, 8, "li") }}</ul>
{% else %}Nothing that this run checked. That a probe can read a concept does not show that the model uses it.
{% endif %}</dd>
</dl>
{% if summary | length > 24 %}
<details><summary>Every probe at its best layer ({{ summary | length }} rows)</summary>{{ table(summary) }}</details>
{% elif summary | length %}{{ table(summary) }}{% endif %}
{% for footnote in footnotes %}<p class="note">{{ footnote }}</p>{% endfor %}
{% endmacro %}
"""

FRAGMENT = "<div>{{ opening() }}</div>"

PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Probing report{% if subject %}: {{ subject }}{% endif %}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 62rem; margin: 0 auto;
  padding: 1rem 1.25rem 4rem; overflow-wrap: break-word; }
h1 { font-size: 1.5rem; line-height: 1.25; }
h2 { font-size: 1.15rem; margin: 2.5rem 0 .25rem; padding-top: 1rem; border-top: 1px solid #d8dee4; }
dl { background: #f3f7fa; border-left: 4px solid #0072b2; padding: .25rem 1.25rem 1rem; }
dt { margin-top: .8rem; }
dd { margin: .15rem 0 0; }
ul { margin: 0; padding-left: 1.2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: .875rem; font-variant-numeric: tabular-nums; margin: .75rem 0; }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.1rem .3rem 0; border-bottom: 1px solid #d8dee4; }
figure { margin: 1rem 0; }
img { max-width: 100%; height: auto; }
.note, figcaption, nav { color: #515a64; font-size: .875rem; }
nav { margin-top: 1.5rem; }
nav a { color: #0062a0; margin-right: 1rem; display: inline-block; }
summary { cursor: pointer; color: #0062a0; }
</style>
</head>
<body>
<main>
<h1>Probing report{% if subject %}: {{ subject }}{% endif %}</h1>
{{ opening() }}
<p class="note">Ranges in brackets are 95% intervals, for these fitted probes on new groups of examples.</p>
<nav>{% for kind, title, _, _ in sections %}<a href="#{{ kind }}">{{ title }}</a>{% endfor %}</nav>
{% macro figure(title, image) %}
<figure><img src="data:image/png;base64,{{ image.data }}" width="{{ image.width }}" height="{{ image.height }}"
 alt="{{ title }} {{ image.chart.subject }}">
<figcaption>{% if image.chart.subject %}{{ image.chart.subject }}: {% endif %}
figures/{{ image.chart.name }}.png and .pdf</figcaption></figure>
{% endmacro %}
{% for kind, title, caption, images in sections %}
<h2 id="{{ kind }}">{{ title }}</h2>
<p class="note">{{ caption }}</p>
{% for image in images[:2] %}{{ figure(title, image) }}{% endfor %}
{% if images[2:] %}
<details><summary>{{ images[2:] | length }} more</summary>
{% for image in images[2:] %}{{ figure(title, image) }}{% endfor %}
</details>
{% endif %}
{% endfor %}
{% if tests | length %}
<h2>The papers' tests</h2>
<p class="note">For replication only. They count cells that share examples as independent, so their p-values are too
small; the answer above does not use them. comparisons.csv has them all.</p>
<details><summary>Wilcoxon and paired t-tests</summary>{{ table(tests) }}</details>
{% endif %}
{% if examples %}
<h2>Examples</h2>
<details id="examples">
<summary>Content warning: these texts come from the data, and may be offensive or upsetting. Show them.</summary>
{% for title, frame in examples %}<h3>{{ title }}</h3>{{ table(frame) }}{% endfor %}
</details>
{% endif %}
{% if settings | length %}
<h2>Settings</h2>
{{ table(settings) }}
{% endif %}
</main>
</body>
</html>
"""
