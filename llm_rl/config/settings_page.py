"""Generates docs/settings.md and recipes/recipe.schema.json. Run `python -m llm_rl.config.settings_page`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llm_rl.config.json_schema import recipe_json_schema
from llm_rl.config.schema import Layout

Node = dict[str, Any]
"""A part of the JSON schema."""

_INTRODUCTION = """\
<!-- Generated from llm_rl/config/schema.py by `python -m llm_rl.config.settings_page`. Do not edit. -->

# Settings

This page lists every key of a [recipe](recipes.md). Only `model.name` and `data.train` are required. Set a key in the
recipe's YAML file, or as `key=value` on the command line.

An editor that uses the YAML language server can complete and check these keys. Start your recipe with this line, giving
the path from the recipe to [the schema](../recipes/recipe.schema.json). An installed package has the schema in
`llm_rl/recipes/`.

```yaml
# yaml-language-server: $schema=path/to/recipes/recipe.schema.json
```
"""
_SOURCE_INTRODUCTION = (
    "Each source in `data.train` or `data.eval` takes these keys. A bare string is short for `{name: ...}`. "
    "A source's own value takes precedence over the one in `data`."
)
_TYPE_NAMES = {"string": "text", "boolean": "`true`, `false`", "object": "mapping", "array": "list"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def generated_files() -> dict[str, str]:
    """Returns the text of each generated file, by its path in the repository."""
    schema = recipe_json_schema()
    return {
        "docs/settings.md": "\n".join(_Page(schema).lines()),
        "recipes/recipe.schema.json": json.dumps(schema, indent=2, ensure_ascii=False) + "\n",
    }


class _Page:
    def __init__(self, schema: Node) -> None:
        self._schema = schema

    def lines(self) -> Iterator[str]:
        yield _INTRODUCTION
        for name, section in self._schema["properties"].items():
            yield from self._section("##", name, section)
            if name == "data":
                yield f"### Sources\n\n{_SOURCE_INTRODUCTION}\n"
                yield from _table_of(self._schema["$defs"]["Source"]["properties"], prefix="")

    def _section(self, heading: str, key: str, node: Node) -> Iterator[str]:
        """Yields a section's table, and then the sections inside it."""
        yield f"{heading} {key}\n\n{_description(node)}\n"
        if variants := node.get("items", node).get("oneOf"):
            yield from _variant_tables(node, [self._properties(variant) for variant in variants])
            return
        settings = self._properties(node)
        inner = {name: setting for name, setting in settings.items() if "oneOf" in setting or self._properties(setting)}
        yield from _table_of({name: settings[name] for name in settings if name not in inner}, prefix=f"{key}.")
        for name, setting in inner.items():
            yield from self._section(f"{heading}#", f"{key}.{name}", setting)

    def _properties(self, node: Node) -> dict[str, Node]:
        """Returns the settings of the section that `node` refers to, or nothing if it is a plain setting."""
        reference = node.get("anyOf", [node])[0].get("$ref")
        return self._schema["$defs"][reference.rpartition("/")[2]]["properties"] if reference else {}


def _table_of(settings: dict[str, Node], prefix: str) -> Iterator[str]:
    names = sorted(settings, key=lambda name: name in Layout.model_fields)  # inherited, but less important
    rows = [(f"`{prefix}{name}`", *_cells(settings[name])) for name in names]
    return _table(("Key", "Default", "Values", "Meaning"), rows)


def _variant_tables(node: Node, variants: list[dict[str, Node]]) -> Iterator[str]:
    """Yields a table of the types of reward or loss, and a table of their other keys."""
    default = node["default"][0] if isinstance(node["default"], list) else node["default"]
    yield f"The default is `{default['type']}`.\n"
    yield from _table(("`type`", "Meaning"), [(f"`{v['type']['const']}`", _description(v["type"])) for v in variants])
    types_by_row: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for variant in variants:
        for name, setting in variant.items():
            if name != "type":
                types_by_row[f"`{name}`", *_cells(setting)].append(f"`{variant['type']['const']}`")
    rows = [
        (name, "any" if len(types) == len(variants) else ", ".join(types), *cells)
        for (name, *cells), types in types_by_row.items()
    ]
    yield from _table(("Key", "With `type`", "Default", "Values", "Meaning"), rows)


def _table(headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    yield f"| {' | '.join(headings)} |"
    yield "|---" * len(headings) + "|"
    yield from (f"| {' | '.join(row)} |" for row in rows)
    yield ""


def _cells(setting: Node) -> tuple[str, str, str]:
    """Returns a setting's default, its allowed values and its description."""
    if "default" not in setting:
        default = "required"
    else:
        value = setting["default"]
        default = f"`{value if isinstance(value, str) else json.dumps(value)}`"
    options = (option for option in setting.get("anyOf", [setting]) if option.get("type") != "null")
    return default, " or ".join(map(_values, options)), _description(setting)


def _values(node: Node) -> str:
    """Returns the allowed values in words, such as "integer ≥ 1, ≤ 512"."""
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    kind = node.get("type", "object")
    bounds = [f"{sign} {_number(node[key])}" for key, sign in _BOUNDS.items() if key in node]
    return f"{_TYPE_NAMES.get(kind, kind)} {', '.join(bounds)}".strip()


def _number(value: float) -> str:
    return "2⁶³" if value == 2**63 else f"{value:,.10g}"


def _description(node: Node) -> str:
    return re.sub(r"docs/(([\w-]+\.md)(?:#[\w-]+)?)", r"[\2](\1)", node["description"])


if __name__ == "__main__":
    for path, text in generated_files().items():
        (Path(__file__).parents[2] / path).write_text(text, encoding="utf-8")
