"""From a recipe file and `key=value` overrides to a validated `Recipe`, or to a message that says what to fix."""

import copy
import difflib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from llm_rl.config.schema import Recipe
from llm_rl.errors import InputError

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]

MAX_RECIPE_BYTES = 1 << 20


def shipped_folder(name: str) -> Path:
    """The wheel carries it inside the package; a checkout keeps it beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("recipes").glob("*.yaml"))}


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Recipe:
    name = None
    if isinstance(recipe, Recipe):
        tree = recipe.model_dump()
    elif isinstance(recipe, Mapping):
        tree = copy.deepcopy(dict(recipe))
    else:
        path = _find(os.fspath(recipe))
        tree, name = _read(path), path.stem
    for override in overrides:
        _apply(tree, override)
    if name and isinstance(tree.setdefault("run", {}), dict):
        tree["run"].setdefault("dir", f"runs/{name}")
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(_explain(problem) for problem in error.errors()[:10])) from None


def recipe_tree(recipe: Recipe) -> dict[str, Any]:
    """Plain data, with the default learning rate filled in."""
    tree = recipe.model_dump(mode="json")
    tree["optimizer"]["lr"] = recipe.peak_lr
    return tree


def recipe_text(recipe: Recipe) -> str:
    return yaml_text(recipe_tree(recipe))


def yaml_text(tree: dict[str, Any]) -> str:
    text = io.StringIO()
    YAML().dump(tree, text)
    return text.getvalue()


def write_recipe(recipe: Recipe, path: Path) -> None:
    path.write_text(recipe_text(recipe), encoding="utf-8")


def parse_source(source: Any) -> Any:
    """A data source as typed on a command line: a name, or YAML."""
    return parse_yaml(source, "The data source") if isinstance(source, str) and source[:1] in ("{", "[") else source


def _find(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_recipes()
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
    try:
        return YAML(typ="safe", pure=True).load(text)
    except Exception as error:  # a tag such as !!bool lets through whatever its constructor raises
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
    """As YAML, "Solve: {prompt}" would be a mapping and "Answer after ####" would lose its end."""
    is_prose = key.strip().rpartition(".")[2] in ("template", "system_prompt")
    return is_prose and text != "null" and not text.startswith(("'", '"'))


def _slot(node: Any, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    raise InputError(f"Cannot set {key}: {node!r} has no '{part}'. Give the whole value of the key above it.")


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def known_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    """Every dotted key, with the section that declares it."""
    for name, field in section.model_fields.items():
        yield prefix + name, section
        for child in _sections(field.annotation):
            yield from known_keys(child, f"{prefix}{name}.")


def _explain(problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"]]
    # pydantic puts a union's tag in the path, as in algorithm.loss.spo.cap and rewards.0.math.weight.
    if path[:2] == ["algorithm", "loss"] or path[:1] == ["rewards"]:
        del path[2:3]
    key = ".".join(path)
    match problem["type"]:
        case "extra_forbidden":
            return _unknown(key, ".".join(part for part in path if not part.isdecimal()))
        case "missing":
            return f"The recipe needs {'model.name' if key == 'model' else key}."
        case "union_tag_not_found":
            return f"The recipe needs {key}.type."
        case "union_tag_invalid":
            return f"{key}.type must be one of {problem['ctx']['expected_tags']}, not '{problem['ctx']['tag']}'."
        case "value_error":
            return f"{key or 'The recipe'}: {problem['ctx']['error']}."
        case "model_type" | "model_attributes_type":
            inner = [known.rpartition(".") for known, _ in known_keys()]
            own = {name for parent, _, name in inner if parent == key.rstrip(".0123456789")}
            names = sorted(own, key=lambda name: (name != "type", name != "name", name))
            return f"{key} must be a mapping such as {{{next(iter(names))}: ...}}. Its keys are: {', '.join(names)}."
    shown = repr(problem["input"])[:80] if not isinstance(problem["input"], list | dict) else "a list or mapping"
    return f"{key}: {problem['msg'].replace('Input should', 'must')} (got {shown})."


def _unknown(shown: str, key: str) -> str:
    owners = dict(known_keys())
    if key in owners:  # it belongs to another member of a union
        types = [section.model_fields["type"].default for known, section in known_keys() if known == key]
        return f"{shown} applies only with type: {', '.join(types)}. Remove it."

    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), known).ratio()
        leaf = difflib.SequenceMatcher(None, key.lower().rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return whole + leaf

    return f"Unknown key {shown}. Did you mean {max(owners, key=likeness)}?"
