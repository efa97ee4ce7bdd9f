"""Which columns hold the prompt and the gold answer, and reading them from a row."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llm_rl.config import Layout
from llm_rl.errors import InputError
from llm_rl.records import Messages, Row
from reward_models.functions import text_of
from reward_models.gold import GOLD_COLUMNS

GoldReader = Callable[[Any], str | None]
"""From an answer column's value to the gold answer, or None where it is unusable."""

PROMPT_NAMES = ("prompt", "question", "problem", "input", "instruction", "query", "messages", "context_messages")
ANSWER_NAMES = GOLD_COLUMNS

# Braces after a LaTeX command, as in \boxed{answer}, are text.
_PLACEHOLDER = re.compile(r"\\[a-zA-Z]+\{[^{}]*\}|\{(?P<name>[A-Za-z_][\w .]*)\}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_AGREEMENT = 0.8


def canonical(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


@dataclass(frozen=True)
class Columns:
    prompt: str | None
    answer: str | None
    template: str | None = None

    def content(self, row: Row) -> str | Messages | None:
        content = _as_content(value_at(row, self.prompt))
        if self.template is None or (self.prompt and content is None):
            return content
        own = content and text_of(content)
        values = {name: own if name == "prompt" else value_at(row, name) for name in _placeholders(self.template)}
        if None in values.values():
            return None
        text = _PLACEHOLDER.sub(lambda match: str(values[match["name"]]) if match["name"] else match[0], self.template)
        return [*content[:-1], content[-1] | {"content": text}] if isinstance(content, list) else _as_content(text)


def find_columns(
    name: str,
    names: Sequence[str],
    sample: Sequence[Row],
    layout: Layout,
    read_gold: GoldReader,
    needs_gold: bool | None,
) -> Columns:
    """`sample` holds some rows, to tell columns that say the same from those that do not."""
    nested = [f"{key}.{inner}" for row in sample for key in row if isinstance(row[key], dict) for inner in row[key]]
    finder = _Finder(name, list(dict.fromkeys([*names, *nested])), sample)
    answer = finder.find("answer", layout.answer_column, ANSWER_NAMES, needs_gold, read_gold)
    template = layout.template
    if layout.prompt_column is None and {"body", "question"} <= finder.by_canonical.keys():  # SVAMP
        template = (template or "{prompt}").replace("{prompt}", "{body} {question}")
    if template is None:
        return Columns(finder.find("prompt", layout.prompt_column, PROMPT_NAMES, True, _question), answer)

    def resolve(match: re.Match[str]) -> str:
        if match["name"] in (None, "prompt"):
            return match[0]
        column = finder.named(match["name"], "Correct data.template: its placeholders are {prompt} and")
        if column == answer or canonical(column) in ("answer", "solution"):
            raise InputError(f"data.template would show the model its answer. Remove {match[0]} from it.")
        return f"{{{column}}}"

    if not (used := _placeholders(template)):
        raise InputError("data.template has no placeholder, so all prompts would be the same. Put {prompt} in it.")
    prompt = finder.find("prompt", layout.prompt_column, PROMPT_NAMES, True, _question) if "prompt" in used else None
    return Columns(prompt, answer, _PLACEHOLDER.sub(resolve, template))


def value_at(row: Row, column: str | None) -> Any:
    if column is None or column in row:
        return row.get(column or "")
    outer, _, inner = column.partition(".")
    return row[outer].get(inner) if isinstance(row.get(outer), dict) else None


class _Finder:
    def __init__(self, source: str, names: list[str], sample: Sequence[Row]) -> None:
        self._source, self._names, self._sample = source, names, sample
        self.by_canonical: dict[str, list[str]] = {}
        for name in names:
            self.by_canonical.setdefault(canonical(name), []).append(name)

    def named(self, wanted: str, fix: str) -> str:
        matches = [wanted] if wanted in self._names else self.by_canonical.get(canonical(wanted), [])
        if len(matches) != 1:
            raise InputError(f"{self._source} has no column '{wanted}'. {fix} one of: {', '.join(self._names)}.")
        return matches[0]

    def find(
        self, role: str, chosen: str | None, known: Sequence[str], required: bool | None, read: GoldReader
    ) -> str | None:
        """With `required` None, the column may be absent but not ambiguous."""
        fix = f"Set data.{role}_column to"
        if chosen:
            return self.named(chosen, fix)
        present = [name for candidate in known for name in self.by_canonical.get(candidate, [])]
        if not present and required:
            raise InputError(f"{self._source} has no {role} column. {fix} one of: {', '.join(self._names)}.")
        if not present:
            return None
        values = {name: [read(value_at(row, name)) for row in self._sample] for name in present}
        first, *others = [name for name in present if any(values[name])] or present
        # A worked solution beside a bare answer is no rival to it.
        rivals = [
            name for name in others if canonical(name) != "solution" and not _agree(values[first], values[name], role)
        ]
        if rivals and required is not False:
            raise InputError(
                f"{self._source} has several {role} columns that differ: {first}, {', '.join(rivals)}. {fix} one."
            )
        return None if rivals else first


def _agree(first: list[str | None], second: list[str | None], role: str) -> bool:
    """One prompt column may wrap the other's question in instructions."""
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one and other]
    same = sum(one == other or (role == "prompt" and (one in other or other in one)) for one, other in pairs)
    return bool(pairs) and same >= _AGREEMENT * len(pairs)


def _placeholders(template: str) -> list[str]:
    return [match["name"] for match in _PLACEHOLDER.finditer(template) if match["name"]]


def _question(value: Any) -> str | None:
    return text_of(_as_content(value) or "").strip() or None


def _as_content(value: Any) -> str | Messages | None:
    if isinstance(value, str) and value.startswith("[{") and '"role"' in value:
        with suppress(ValueError, RecursionError):  # a conversation in a spreadsheet's cell
            value = json.loads(value)
    if isinstance(value, str):
        return value if value.strip() and _is_text(value) else None
    if isinstance(value, list) and any(isinstance(m, dict) and isinstance(m.get("content"), list) for m in value):
        with suppress(TypeError, KeyError):  # content in parts; one with an image is left unusable
            value = [message | {"content": text_of(message)} for message in value]
    if not isinstance(value, list) or not all(map(_is_message, value)):
        return None
    # A conversation that ends with the assistant's reply would show the policy its answer.
    messages = list(value)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages if messages and messages[-1]["content"].strip() else None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and _is_text(value.get("role")) and _is_text(value.get("content"))


def _is_text(value: Any) -> bool:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))
