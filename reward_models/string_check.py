"""OpenAI's string-check grader: two templates, filled in and compared."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from reward_models.functions import RewardError, text_of
from reward_models.reasoning import REASONING_TAG, outside_reasoning

Operation = Literal["eq", "ne", "like", "ilike"]

_PLACEHOLDER = re.compile(r"\{\{([^{}]*)\}\}")
_ITEM = re.compile(r"item((?:\.[^.\[\]]+)(?:\.[^.\[\]]+|\[\d{1,9}\])*)")
_REPLY = "sample.output_text"
_OPERATIONS: dict[str, Callable[[str, str], bool]] = {
    "eq": lambda text, reference: text == reference,
    "ne": lambda text, reference: text != reference,
    "like": lambda text, reference: reference in text,
    "ilike": lambda text, reference: reference.casefold() in text.casefold(),
}


class StringCheck:
    """Scores 1 if the filled-in templates `input` and `reference` compare as `operation` asks, and otherwise 0.

    `{{sample.output_text}}` is the reply without its reasoning, and `{{item.NAME}}` is a column. A row that lacks such
    a column gets None.
    """

    def __init__(self, input: str, reference: str, operation: Operation) -> None:
        self.__name__, self._templates, self._operation = "string_check", (input, reference), operation
        names = [name.strip() for template in self._templates for name in _PLACEHOLDER.findall(template)]
        if unknown := [name for name in names if name != _REPLY and not _ITEM.fullmatch(name)]:
            raise RewardError(f"string_check cannot fill in {{{{{unknown[0]}}}}}. It knows {_REPLY} and item.NAME.")
        if _REPLY not in names:
            raise RewardError(f"string_check never looks at the reply. Put {{{{{_REPLY}}}}} in its input.")
        self._paths = {name: re.findall(r"[^.\[\]]+", name)[1:] for name in names if name != _REPLY}
        self._columns = {path[0] for path in self._paths.values()}
        self.reads_columns: bool = bool(self._columns)

    def check_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        """Raises `RewardError` if a template reads a column that is empty or missing in all these rows."""
        for name, path in self._paths.items():
            if not any(_value_at(row, path) for row in rows):
                columns = ", ".join(dict.fromkeys(column for row in rows for column in row))
                raise RewardError(
                    f"string_check reads {name}, which the data does not have. Its columns are: {columns}."
                )

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        return [
            self._score(text_of(completion), {name: columns[name][index] for name in self._columns})
            for index, completion in enumerate(completions)
        ]

    def _score(self, reply: str, item: dict[str, Any]) -> float | None:
        values = {name: _value_at(item, path) for name, path in self._paths.items()}
        if not all(values.values()):
            return None
        # The blank lines that set reasoning apart are no part of the answer.
        values[_REPLY] = outside_reasoning(reply)[0].strip() if REASONING_TAG.search(reply) else reply
        text, reference = (_PLACEHOLDER.sub(lambda m: values[m[1].strip()], template) for template in self._templates)
        # Every text contains an empty one, so an empty reply would always pass as the reference.
        is_vacuous = self._operation.endswith("like") and not reference
        return float(_OPERATIONS[self._operation](text, reference) and not is_vacuous)


def _value_at(value: Any, path: list[str]) -> str:
    for key in path:
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key) if isinstance(value, dict) else None
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)
