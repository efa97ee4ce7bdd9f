"""Turns pydantic's errors about a recipe into messages that say what to fix."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from llm_rl.config.schema import Recipe

_MAX_MISTAKES = 10


def explain(error: ValidationError) -> str:
    """Returns a line for each of the first few mistakes."""
    return "\n".join(_explain_one(problem) for problem in error.errors()[:_MAX_MISTAKES])


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def known_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    """Yields every dotted key, with the section that declares it. Keys that several types share are repeated."""
    for name, field in section.model_fields.items():
        yield prefix + name, section
        for child in _sections(field.annotation):
            yield from known_keys(child, f"{prefix}{name}.")


def _explain_one(problem: Mapping[str, Any]) -> str:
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
        case "too_short":
            return f"{key} must list at least {problem['ctx']['min_length']} item."
        case "too_long":
            return f"{key} can list at most {problem['ctx']['max_length']:,} items."
    shown = repr(problem["input"])[:80] if not isinstance(problem["input"], list | dict) else "a list or mapping"
    message = re.sub(r"^(Input|String) should", "must", problem["msg"])
    return f"{key}: {message} (got {shown})."


def _unknown(shown: str, key: str) -> str:
    """Explains an unknown key. `shown` is the key as the user wrote it, and `key` the same without list indexes."""
    owners = dict(known_keys())
    if key in owners:  # it belongs to another type of reward or loss
        types = [section.model_fields["type"].default for known, section in known_keys() if known == key]
        return f"{shown} applies only with type: {', '.join(types)}. Remove it."

    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), known).ratio()
        leaf = difflib.SequenceMatcher(None, key.lower().rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return whole + leaf

    return f"Unknown key {shown}. Did you mean {max(owners, key=likeness)}?"
