"""Reads and writes recipe files, and applies `key=value` overrides."""

import copy
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML

from llm_rl.config.mistakes import explain
from llm_rl.config.schema import Recipe
from llm_rl.errors import InputError

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]

MAX_RECIPE_BYTES = 1 << 20


def shipped_folder(name: str) -> Path:
    """Returns the `recipes` or `launch` folder. It is inside an installed package, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def shipped_recipes() -> dict[str, Path]:
    """Returns the path of each shipped recipe, by its name."""
    return {path.stem: path for path in sorted(shipped_folder("recipes").glob("*.yaml"))}


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Recipe:
    """Returns the validated recipe with the overrides applied, or raises `InputError` with what to fix.

        load_recipe("quickstart", ["run.steps=10", "model.lora={rank: 8}"])

    `recipe` is a shipped recipe's name, a path, a mapping of settings or a `Recipe`.
    """
    name = None
    if isinstance(recipe, Recipe):
        tree = recipe.model_dump()
    elif isinstance(recipe, Mapping):
        tree = copy.deepcopy(dict(recipe))
    else:
        path = _find(os.fspath(recipe))
        tree = _read(path)
        name = path.stem
    for override in overrides:
        _apply(tree, override)
    if name and isinstance(tree.setdefault("run", {}), dict):
        tree["run"].setdefault("dir", f"runs/{name}")
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def recipe_tree(recipe: Recipe) -> dict[str, Any]:
    """Returns the recipe as nested dictionaries, with the default learning rate filled in."""
    tree = recipe.model_dump(mode="json")
    tree["optimizer"]["lr"] = recipe.peak_lr
    return tree


def recipe_text(recipe: Recipe) -> str:
    """Returns the recipe as YAML, with every setting written out."""
    return yaml_text(recipe_tree(recipe))


def yaml_text(tree: dict[str, Any]) -> str:
    """Returns the dictionary as YAML, with its keys in their own order."""
    text = io.StringIO()
    YAML().dump(tree, text)
    return text.getvalue()


def write_recipe(recipe: Recipe, path: Path) -> None:
    path.write_text(recipe_text(recipe), encoding="utf-8")


def parse_source(source: Any) -> Any:
    """Returns a data source from a command line: parsed if it is a YAML mapping or list, and otherwise unchanged."""
    return parse_yaml(source, "The data source") if isinstance(source, str) and source[:1] in ("{", "[") else source


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    shipped = shipped_recipes()
    if path.is_file():
        return path
    if name in shipped:
        return shipped[name]
    raise InputError(f"There is no recipe '{name}'. Give the path of a YAML file, or one of: {', '.join(shipped)}.")


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a recipe. A data file goes under data.train.")
    tree = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold sections such as 'model:' and 'data:'.")
    return tree


def parse_yaml(text: bytes | str, origin: str) -> Any:
    """Returns the parsed value, or raises an `InputError` that names the text as `origin`."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except Exception as error:  # with a tag such as !!bool, the parser can raise any kind of exception
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise InputError(f"{origin} is not valid YAML{place}: {getattr(error, 'problem', error)}") from None


def _apply(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"The override '{override}' must have the form key=value, such as run.steps=10.")
    *parents, last = key.strip().split(".")
    node: Any = tree
    for part in parents:
        slot = _slot(node, part, key)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    node[_slot(node, last, key)] = text if is_free_text(key, text) else parse_yaml(text, f"The value of {key}")


def is_free_text(key: str, text: str) -> bool:
    """Returns whether an override's value is taken as typed, and not parsed as YAML.

    As YAML, "Solve: {prompt}" would be a mapping, and "Answer after ####" would lose its end as a comment.
    """
    is_prose = key.strip().rpartition(".")[2] in ("template", "system_prompt")
    is_one_stop_string = key.strip() == "sampling.stop" and not text.startswith("[")
    return (is_prose or is_one_stop_string) and text != "null" and not text.startswith(("'", '"'))


def _slot(node: Any, part: str, key: str) -> str | int:
    """Returns one part of a dotted key as an index into `node`, which is a mapping or a list."""
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    raise InputError(f"Cannot set {key}: {node!r} has no '{part}'. Give the whole value of the key above it.")
