"""Finding which columns hold each part of a problem."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from llm_rl.config.schema import Layout
from llm_rl.data.cells import Unusable, canonical, decoded, is_empty, is_missing_as_text, is_text, value_at
from llm_rl.data.messages import is_conversation, read_history, read_messages, read_tools
from llm_rl.data.option_answers import is_letter, ways_to_read
from llm_rl.data.options import OptionColumns, option_columns, split_lettered
from llm_rl.errors import InputError
from llm_rl.records import Row
from reward_models.gold import GOLD_COLUMNS

log = logging.getLogger(__name__)

GoldReader = Callable[[Any], str | None]
"""Takes a value of the answer column. Returns the gold answer, or None if the value has no usable one."""

PROMPT_NAMES = ("prompt", "question", "problem", "input", "instruction", "query", "messages", "context_messages")
ANSWER_NAMES = GOLD_COLUMNS
# Braces after a LaTeX command, as in \boxed{answer}, are text.
PLACEHOLDER = re.compile(r"\\[a-zA-Z]+\{[^{}]*\}|\{(?P<name>[A-Za-z_][\w .]*)\}")

# These are tried only if none of the names above is found.
_RARER_PROMPT_NAMES = ("conversations", "conversation", "question_stem", "question.stem")
_RARER_ANSWER_NAMES = ("answers.text", "answers_spans.spans", "answers")
_RIGHT_OPTION_NAMES = (
    "answerkey", "answer_key", "correct", "correct_option", "correct_choice", "answer_letter", "choice_answer",
    "answer_idx", "answer_index", "gold_index", "cop",
)  # fmt: skip
_PASSAGE_NAMES = (
    "background", "context", "passage", "passages", "article", "document", "story", "paragraph", "table_title", "table",
)  # fmt: skip
_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_PREFILL_NAMES = ("prefill", "assistant_prefill", "response_prefix")
_DOUBTFUL_NAME = re.compile(r"(?:answer|sol|op|)_?[a01]")
_AGREEMENT = 0.8


@dataclass(frozen=True)
class Columns:
    """The names of the columns that hold each part of a problem.

    Stored runs hold a digest of its repr, so every field after the first three must have `repr=False`.
    """

    prompt: str | None
    answer: str | None
    template: str | None = None
    passages: tuple[str, ...] = field(default=(), repr=False)
    """Texts that go before the question."""
    input: str | None = field(default=None, repr=False)
    """The text that an instruction applies to, as in Alpaca. It goes after the instruction."""
    options: OptionColumns | None = field(default=None, repr=False)
    system: str | None = field(default=None, repr=False)
    history: str | None = field(default=None, repr=False)
    tools: str | None = field(default=None, repr=False)
    prefill: str | None = field(default=None, repr=False)

    def used(self) -> set[str]:
        """Returns the names of all columns in use. For a nested one such as `a.b`, that includes `a`."""
        single = (self.prompt, self.answer, self.input, self.system, self.history, self.tools, self.prefill)
        several = (*self.passages, *placeholders(self.template), *(self.options.names if self.options else ()))
        return {part for name in (*single, *several) if name for part in (name, name.partition(".")[0])}


def find_columns(
    name: str,
    names: Sequence[str],
    sample: Sequence[Row],
    layout: Layout,
    read_gold: GoldReader,
    needs_gold: bool | None,
) -> Columns:
    """Returns the columns of the source `name`, going by `layout`, the column `names` and a `sample` of rows.

    `needs_gold` is True if an answer column is required, None if one is used when present, and False if no reward needs
    one. Raises InputError if a column is missing or the choice is ambiguous.
    """
    finder = _Finder(name, names, sample)
    template = layout.template
    if layout.prompt_column is None and {"body", "question"} <= finder.by_canonical.keys():  # SVAMP
        template = (template or "{prompt}").replace("{prompt}", "{body} {question}")
    template = template and PLACEHOLDER.sub(finder.resolve_placeholder, template)
    shown = placeholders(template)
    if template is not None and not shown:
        raise InputError("data.template has no placeholder, so all prompts would be the same. Put {prompt} in it.")
    prompt = _find_prompt(finder, layout) if template is None or "prompt" in shown else None
    options = _find_options(finder, layout, shown)
    answer = _find_answer(finder, layout, options, shown, read_gold, needs_gold)
    columns = Columns(prompt, answer, template, options=options)

    def free(known: Sequence[str], read: Callable[[Any], Any]) -> list[str]:
        """Returns the columns with a `known` name that have no use yet, and whose values `read` accepts."""
        return [name for name in finder.present(known) if name not in columns.used() and finder.holds(name, read)]

    def one(known: Sequence[str], read: Callable[[Any], Any]) -> str | None:
        """Returns the first of those columns, preferring one that has values."""
        return min(free(known, read), key=lambda name: all(map(is_missing_as_text, finder.values(name))), default=None)

    if prompt:  # a template without {prompt} defines the whole question, so nothing is added to it
        inputs = free(["input"], plain_text) if canonical(prompt) == "instruction" else []
        columns = replace(columns, passages=tuple(free(_PASSAGE_NAMES, _words)), input=next(iter(inputs), None))
    return replace(
        columns,
        system=one(_SYSTEM_NAMES, _words),
        history=one(["history"], read_history),
        tools=one(["tools", "functions"], read_tools),
        prefill=one(_PREFILL_NAMES, _words),
    )


def placeholders(template: str | None) -> list[str]:
    """Returns the names in a template's braces: ["prompt", "hint"] for "{prompt} Hint: {hint}"."""
    return [match["name"] for match in PLACEHOLDER.finditer(template or "") if match["name"]]


def plain_text(value: Any) -> str:
    """Returns a text or number as text, and a list of texts as paragraphs."""
    if isinstance(value, list) and all(map(is_text, value)):
        return "\n\n".join(value)
    if not (is_text(value) or isinstance(value, int | float)):
        raise Unusable("a passage, input or system prompt that is not text")
    return str(value)


def _words(value: Any) -> str | None:
    """Like `plain_text`, but returns None for a number. In a column such as `paragraph`, a number is only an index."""
    return None if isinstance(value, int | float) else plain_text(value)


class _Finder:
    """Looks up a source's columns by name, and their values in a sample of its rows."""

    def __init__(self, source: str, names: Sequence[str], sample: Sequence[Row]) -> None:
        cells = ((key, decoded(value)) for row in sample for key, value in row.items())
        nested = [f"{key}.{inner}" for key, value in cells if isinstance(value, dict) for inner in value]
        self.source = source
        self.names = list(dict.fromkeys([*names, *nested]))
        self.sample = sample
        self.by_canonical: dict[str, list[str]] = {}
        for name in self.names:
            self.by_canonical.setdefault(canonical(name), []).append(name)

    def present(self, known: Sequence[str]) -> list[str]:
        """Returns the source's columns that have one of the `known` canonical names, in the order of `known`."""
        return [name for candidate in known for name in self.by_canonical.get(candidate, [])]

    def values(self, name: str) -> list[Any]:
        """Returns the column's non-empty values in the sample."""
        return [value for row in self.sample if not is_empty(value := value_at(row, name))]

    def holds(self, name: str, read: Callable[[Any], Any]) -> bool:
        """Whether `read` accepts any of its values. An empty column passes, since other rows may fill it."""
        values = self.values(name)
        return not values or any(_tried(read, value) is not None for value in values)

    def named(self, wanted: str, fix: str) -> str:
        """Returns the column that the user means by `wanted`. `fix` starts the advice if there is none."""
        matches = [wanted] if wanted in self.names else self.by_canonical.get(canonical(wanted), [])
        if len(matches) != 1:
            raise InputError(f"{self.source} has no column '{wanted}'. {fix} one of: {', '.join(self.names)}.")
        return matches[0]

    def resolve_placeholder(self, match: re.Match[str]) -> str:
        if match["name"] in (None, "prompt"):
            return match[0]
        return "{" + self.named(match["name"], "Correct data.template: its placeholders are {prompt} and") + "}"

    def choose(self, role: str, present: Sequence[str], required: bool | None, read: GoldReader) -> str | None:
        """Returns the first of the `present` columns that has values, for the `role` "prompt" or "answer".

        Columns that disagree raise InputError, or give None if `required` is False. Having no column is an error only
        if `required` is True.
        """
        fix = f"Set data.{role}_column to"
        if not present and required:
            raise InputError(f"{self.source} has no {role} column. {fix} one of: {', '.join(self.names)}.")
        if not present:
            return None
        values = {name: [read(value_at(row, name)) for row in self.sample] for name in present}
        first, *others = [name for name in present if any(values[name])] or present
        # A worked solution is expected to differ from the bare answer beside it.
        rivals = [
            name for name in others if canonical(name) != "solution" and not _agree(values[first], values[name], role)
        ]
        if rivals and required is not False:
            raise InputError(
                f"{self.source} has several {role} columns that differ: {first}, {', '.join(rivals)}. {fix} one"
                + (", or join them in data.template." if role == "prompt" else ".")
            )
        return None if rivals else first


def _find_prompt(finder: _Finder, layout: Layout) -> str | None:
    if layout.prompt_column:
        return finder.named(layout.prompt_column, "Set data.prompt_column to")
    present = finder.present(PROMPT_NAMES)
    if not any(question_in(value) for name in present for value in finder.values(name)):
        present = finder.present(_RARER_PROMPT_NAMES) or present
    if (inputs := finder.present(["input"])) and (instructions := finder.present(["instruction"])):
        pairs = [(question_in(row.get(instructions[0])), question_in(row.get(inputs[0]))) for row in finder.sample]
        if any(instruction and instruction not in (given or "") for instruction, given in pairs):
            present.remove(inputs[0])  # Alpaca's layout, where the two are halves of one prompt
    return finder.choose("prompt", present, True, question_in)


def _find_options(finder: _Finder, layout: Layout, shown: Sequence[str]) -> OptionColumns | None:
    chosen = [canonical(layout.answer_column)] if layout.answer_column else [*ANSWER_NAMES, *_RIGHT_OPTION_NAMES]
    answers = [name for name in finder.present(chosen) if finder.values(name)]
    empty = []
    for candidate in option_columns(finder.names, next(iter(answers), None)):
        values = finder.values(candidate.names[-1 if candidate.form == "right answer first" else 0])
        if set(candidate.names) & set(shown):  # the template places them, but a list still needs formatting
            if candidate.form != "one column" or all(isinstance(decoded(value), str) for value in values):
                return None
        elif shown and "prompt" not in shown:
            continue
        if not values:
            empty.append(candidate)
        elif _holds_options(finder, candidate, answers):
            return candidate
    # Rows outside the sample may have options.
    return next((candidate for candidate in empty if not _DOUBTFUL_NAME.fullmatch(canonical(candidate.names[0]))), None)


def _holds_options(finder: _Finder, candidate: OptionColumns, answers: Sequence[str]) -> bool:
    """Whether the candidate really holds options. If that is in doubt, most answers must name one of them."""
    rows = [(row, options) for row in finder.sample if (options := _tried(candidate.read, row))]
    if not rows or candidate.form == "right answer first":
        return bool(rows)
    name = canonical(candidate.names[0])
    is_prose = candidate.form == "one column" and all(
        isinstance(text := decoded(value), str) and not split_lettered(text)
        for value in finder.values(candidate.names[0])
    )
    if not (is_prose or _DOUBTFUL_NAME.fullmatch(name)):
        return True
    if not answers:
        return name == "a" and len(candidate.names) > 2
    # answer_1 and answer_2 may be spellings of the answer, which would match it as text.
    ignored = {"text"} if name.startswith(("answer", "sol")) else set()
    if name == "a" and len(candidate.names) == 2:  # columns a and b may just be the two numbers of a sum
        ignored = {"text", "index_from_0", "index_from_1"}
    fits = (sum(bool(ways_to_read(value_at(row, n), options) - ignored) for row, options in rows) for n in answers)
    return max(fits) > len(rows) / 2


def _find_answer(
    finder: _Finder,
    layout: Layout,
    options: OptionColumns | None,
    shown: Sequence[str],
    read_gold: GoldReader,
    needs_gold: bool | None,
) -> str | None:
    answer: str | None
    if layout.answer_column:
        answer = finder.named(layout.answer_column, "Set data.answer_column to")
    elif options and options.form == "right answer first":
        answer = options.names[0]
    elif not (options and (answer := _find_right_option(finder, options))):
        present = finder.present(ANSWER_NAMES)
        if not present and needs_gold is not False:
            present = finder.present(_RARER_ANSWER_NAMES)[:1]
        if needs_gold is None:  # in a puzzle such as Countdown, the target is a part of the question
            present = [name for name in present if not (name in shown and canonical(name) == "target")]
        answer = finder.choose("answer", present, needs_gold, read_gold)
    for name in shown:
        if needs_gold is False and canonical(name) in ("answer", "solution"):
            log.warning("%s: data.template shows the model the column '%s'.", finder.source, name)
        elif needs_gold is not False and (name == answer or canonical(name) in ("answer", "solution")):
            raise InputError(
                f"data.template would show the model its answer. Remove {{{name}}} from it. "
                "If that is a part of the question, use rewards that need no gold answer."
            )
    return answer


def _find_right_option(finder: _Finder, options: OptionColumns) -> str | None:
    """Returns the column that names the right option, letters first. None means: try the usual answer columns."""
    if not (rows := [(row, read) for row in finder.sample if (read := _tried(options.read, row))]):
        return None

    def names_options(name: str) -> bool:
        return any("label" in ways_to_read(value_at(row, name), read) for row, read in rows)

    usual = [name for name in finder.present(ANSWER_NAMES) if finder.values(name) and canonical(name) != "solution"]
    own = [name for name in finder.present(_RIGHT_OPTION_NAMES) if finder.values(name)]
    lettered = [name for name in usual + own if all(is_letter(value_at(row, name)) for row in finder.sample)]
    # Y and N under `correct` say whether someone got it right.
    lettered = [name for name in lettered if name in usual or names_options(name)]
    if lettered:
        return finder.choose("answer", lettered, None, lambda value: value.strip("(). ").upper())
    return None if usual else next(iter(own), None)


def _agree(first: list[str | None], second: list[str | None], role: str) -> bool:
    """Whether two columns' values mostly match. A prompt also matches one that wraps it in instructions."""
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one and other]
    same = sum(one == other or (role == "prompt" and (one in other or other in one)) for one, other in pairs)
    return bool(pairs) and same >= _AGREEMENT * len(pairs)


def question_in(value: Any) -> str | None:
    """Returns the text of a prompt, or of a conversation's last message that is not the assistant's."""
    if is_conversation(value):
        asked = [message for message in _tried(read_messages, value) or () if message["role"] != "assistant"]
        value = asked[-1]["content"] if asked else None
    return (value.strip() or None) if is_text(value) else None


def _tried(read: Callable[[Any], Any], value: Any) -> Any:
    with suppress(Unusable):
        return read(value)
    return None
