"""Renders the OpenAPI schema as the API reference. FastAPI's own page would load scripts from another host."""

import json

from jinja2 import Environment

from llm_rl.records import Row

_PAGE = Environment(autoescape=True).from_string("""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>llm-rl API</title><link rel="icon" href="data:,"><link rel="stylesheet" href="page/style.css">
<main class="reference">
<h1>llm-rl API</h1>
<p>Send <code>Authorization: Bearer TOKEN</code> to every route but <code>/health</code>.
<a href="openapi.json">openapi.json</a> &middot; <a href="./">Runs</a></p>
{% for path, methods in schema.paths.items() %}{% for method, route in methods.items() %}
<section class="card"><h3><code>{{ method | upper }} {{ path }}</code> <span class="dim">{{ route.summary }}</span></h3>
{% if route.description %}<p>{{ route.description }}</p>{% endif %}
{% for parameter in route.parameters or [] if parameter.in == "query" %}
<p><code>?{{ parameter.name }}</code> <span class="dim">{{ brief(parameter.schema) }}</span></p>{% endfor %}
{% for body in ((route.requestBody or {}).content or {}).values() %}{% set name = body.schema["$ref"].split("/")[-1] %}
<p>Body: <a href="#{{ name }}">{{ name }}</a></p>{% endfor %}
</section>{% endfor %}{% endfor %}
<h2>Types</h2>
{% for name, type in schema.components.schemas.items() %}
<section class="card" id="{{ name }}"><h3>{{ name }}</h3>
{% for field, details in type.properties.items() %}
<p><code>{{ field }}</code>{{ " (required)" if field in (type.required or []) }}
<span class="dim">{{ brief(details) }}</span> {{ details.description }}</p>{% endfor %}
</section>{% endfor %}
</main></html>""")


def reference_page(schema: Row) -> str:
    """Returns the HTML for an OpenAPI schema."""
    return _PAGE.render(schema=schema, brief=_brief)


def _brief(details: Row) -> str:
    """Returns a field's type in a few words, given its JSON schema."""
    if "$ref" in details:
        return details["$ref"].rpartition("/")[2]
    if choices := details.get("anyOf") or details.get("oneOf"):
        return " or ".join(map(_brief, choices))
    if values := details.get("enum") or ([details["const"]] if "const" in details else None):
        return " or ".join(map(json.dumps, values))
    return f"list of {_brief(details['items'])}" if "items" in details else details.get("type", "anything")
