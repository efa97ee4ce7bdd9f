"""Building one problem from the columns of a row."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_uppercase as LETTERS
from typing import Any

from llm_rl.config.schema import LastReply, Layout
from llm_rl.data.cells import Unusable, canonical, decoded, is_empty, is_missing_as_text, is_text, value_at
from llm_rl.data.columns import PLACEHOLDER, Columns, GoldReader, placeholders, plain_text, question_in
from llm_rl.data.last_reply import common_prefill, kind_of_replies, kind_of_reply
from llm_rl.data.messages import is_conversation, read_history, read_messages, read_tools
from llm_rl.data.option_answers import Kind, answer_kind, chosen_options
from llm_rl.data.options import Options
from llm_rl.data.sources import Table
from llm_rl.data.templated import looks_templated
from llm_rl.errors import InputError
from llm_rl.records import Messages, Row
from reward_models.functions import as_messages

MISSING_AS_TEXT = "'nan' or 'None' taken for an empty cell"
"""One of `Reading.extras`."""

_TRANSCRIPT_NAMES = ("messages", "conversations", "conversation")
_LIST_OF_TEXTS = re.compile(r"""\[['"]""")
_COUNTED_FROM: dict[Kind | None, str] = {
    "index_from_0": "options counted from 0",
    "index_from_1": "options counted from 1",
}
_SHORTEST_QUOTE = 20  # a shorter text may occur in the question by chance


@dataclass(slots=True)
class Reading:
    """The problem in one row. `content`, `answer`, `tools`, `prefill` and `was_text` are as in `Prompt`."""

    content: str | Messages
    answer: str | None = None
    tools: list[Row] | None = None
    prefill: str = ""
    was_text: bool = True
    hides_a_reply: bool = False
    """Whether the row ends with a reference reply, which was removed."""
    extras: tuple[str, ...] = ()
    """What was read besides a plain prompt and answer. Each completes "rows were read with ...".

    They are part of a run's identity, so rewording one stops stored runs from resuming.
    """


@dataclass(frozen=True)
class RowReader:
    """Reads the rows of one source. Build it with `RowReader.of`."""

    source: str
    columns: Columns
    read_gold: GoldReader
    answer_kind: Kind | None = None
    """How answers name their options. None if that is unclear and no reward needs to know."""
    last_reply: LastReply | None = None
    """What a final assistant message is. If None, that is decided row by row."""
    known_prefill: str | None = None
    """A final assistant message with this text is always a prefill."""

    @classmethod
    def of(
        cls,
        table: Table,
        sample: Sequence[Row],
        columns: Columns,
        layout: Layout,
        read_gold: GoldReader,
        needs_gold: bool | None,
    ) -> "RowReader":
        """Returns a reader for the table. Where `layout` does not say, it infers `answer_kind` and `last_reply`."""
        reader = cls(table.name, columns, read_gold, layout.answer_kind, layout.last_reply)
        if columns.options and columns.options.form == "right answer first":
            reader = replace(reader, answer_kind="text")
        elif columns.options and columns.answer and not reader.answer_kind:
            try:
                kind = answer_kind(reader._answers_with_options(table), table.name, columns.answer)
                reader = replace(reader, answer_kind=kind)
            except InputError:
                if needs_gold is not False:
                    raise
        if columns.prompt and not reader.last_reply:
            in_transcripts = canonical(columns.prompt) in _TRANSCRIPT_NAMES
            replies = list(reader._last_replies(sample))
            if prefill := common_prefill(replies):
                return replace(reader, known_prefill=prefill)
            reader = replace(reader, last_reply=kind_of_replies(replies, in_transcripts))
        return reader

    def read(self, row: Row, number: int) -> Reading:
        """Returns the row's problem, or raises `Unusable`. `number` is the row's number, for messages."""
        columns = self.columns
        reading = Reading("")
        if columns.prompt:
            self._read_prompt(reading, value_at(row, columns.prompt))
        self._read_answer(reading, value_at(row, columns.answer))
        if isinstance(reading.content, str):
            reading.content = self._whole_question(reading, row, reading.content)
        else:
            self._complete_conversation(reading, reading.content, row, number)
        if columns.history or columns.system or columns.tools or columns.prefill:
            self._add_surroundings(reading, row)
        return reading

    def _read_prompt(self, reading: Reading, value: Any) -> None:
        if is_conversation(value):
            reading.content = read_messages(value)
            reading.was_text = False
            if not (isinstance(value, list) and value == reading.content) and not _was_plain(value, reading.content):
                reading.extras += ("converted messages",)
        elif is_text(value) and value.strip():
            reading.content = value
        else:
            raise self._no_prompt()

    def _read_answer(self, reading: Reading, value: Any) -> None:
        if isinstance(value, str) and _LIST_OF_TEXTS.match(value) and isinstance(listed := decoded(value), list):
            value = listed
            reading.extras += ("lists of answers",)
        if isinstance(value, list) and len(value) > 1 and all(each == value[0] for each in value):
            value = value[0]
        reading.answer = self.read_gold(value)

    def _complete_conversation(self, reading: Reading, messages: Messages, row: Row, number: int) -> None:
        """Builds the last user message in place, and removes a final reply or makes it the prefill."""
        replies = []
        while messages and messages[-1]["role"] == "assistant":
            replies.append(messages.pop())
        if not messages:
            raise self._no_prompt()
        asked = messages[-1]
        if asked["role"] != "user":  # such as a tool's result
            asked = next((message for message in reversed(messages) if message["role"] == "user"), asked)
        if not asked["content"].strip():
            raise self._no_prompt()
        asked["content"] = self._whole_question(reading, row, asked["content"])
        if not replies:
            return
        kind = "reference" if len(replies) > 1 else self.last_reply or kind_of_reply(replies[0], reading.answer)
        if len(replies) == 1 and replies[0]["content"] == self.known_prefill:
            kind = "prefill"
        if kind is None:
            raise InputError(
                f"{self.source}, row {number}, ends with an assistant message: {replies[0]['content'][-60:]!r}. "
                "Set data.last_reply to prefill if the model is to continue such messages, "
                "or to reference if it must not see them."
            )
        reading.hides_a_reply = kind == "reference"
        if kind == "prefill":
            reading.prefill = replies[0]["content"]
            reading.extras += ("prefills",)

    def _whole_question(self, reading: Reading, row: Row, text: str) -> str:
        """Returns the question with its passage, input and options, in the template."""
        columns = self.columns
        options = columns.options.read(row) if columns.options else None
        own = text
        if columns.passages or columns.input:
            before = [_new_text(reading, row, name, text) for name in columns.passages]
            text = "\n\n".join(filter(None, [*before, text, _new_text(reading, row, columns.input, text)]))
        if options:
            text = self._with_options(reading, row, text, options)
        if text != own and looks_templated(own):
            raise Unusable("a passage or options beside a prompt that has a chat template's marks in it")
        if columns.template is not None:
            values = {name: value_at(row, name) for name in placeholders(columns.template)} | {"prompt": text}
            if options and columns.options and columns.options.form == "one column":
                values[columns.options.names[0]] = options.lines()
            if None in values.values():
                raise self._no_prompt()
            text = PLACEHOLDER.sub(lambda m: str(values[m["name"]]) if m["name"] else m[0], columns.template)
            if not (is_text(text) and text.strip()):
                raise self._no_prompt()
        return text

    def _with_options(self, reading: Reading, row: Row, text: str, options: Options) -> str:
        """Returns the question with its options, and sets the answer to the right option's letter."""
        assert self.columns.options
        in_template = self.columns.options.names[0] in placeholders(self.columns.template)
        listed = None if in_template else options.places_in(text)
        value = value_at(row, self.columns.answer)
        chosen = chosen_options(value, reading.answer, options, self.answer_kind) if self.answer_kind else []
        letters = ", ".join(sorted(LETTERS[listed[place] if listed else place] for place in chosen)) or None
        if not listed or letters != reading.answer:
            reading.extras += (_COUNTED_FROM.get(self.answer_kind, "options"),)
        reading.answer = letters
        return text if listed or in_template else f"{text.rstrip()}\n{options.lines()}"

    def _add_surroundings(self, reading: Reading, row: Row) -> None:
        """Adds the earlier turns, system prompt, tools and prefill from their own columns."""
        columns = self.columns
        if history := self._earlier_turns(reading, row):
            messages = as_messages(reading.content)
            start = int(messages[0]["role"] == "system")
            reading.content = [*messages[:start], *history, *messages[start:]]
            reading.extras += ("earlier turns",)
        messages = as_messages(reading.content)
        own = messages[0]["content"] if messages[0]["role"] == "system" else None
        if system := _new_text(reading, row, columns.system, own or ""):
            text = "\n\n".join(filter(None, [system, own]))
            reading.content = [{"role": "system", "content": text}, *messages[own is not None :]]
        if not is_empty(tools := decoded(_optional_value(reading, row, columns.tools))):
            reading.tools = read_tools(tools)
            reading.extras += ("tools",)
        if (prefill := _new_text(reading, row, columns.prefill, "")) and prefill != reading.prefill:
            reading.prefill += prefill

    def _earlier_turns(self, reading: Reading, row: Row) -> Messages:
        """Returns the history. If it ends with the row's own question, that and its reply are left out."""
        if is_empty(history := decoded(_optional_value(reading, row, self.columns.history))):
            return []
        turns = read_history(history)
        last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
        if last is None or turns[last]["content"].strip() != question_in(value_at(row, self.columns.prompt)):
            return turns
        reading.hides_a_reply |= last + 1 < len(turns)
        return turns[:last]

    def _answers_with_options(self, table: Table) -> Iterator[tuple[Any, Options]]:
        for row in table:
            with suppress(Unusable):
                if self.columns.options and (options := self.columns.options.read(row)):
                    yield value_at(row, self.columns.answer), options

    def _last_replies(self, rows: Sequence[Row]) -> Iterator[tuple[Row, str | None]]:
        """Yields the assistant messages that end these rows' conversations, each with its gold answer."""
        hiding = replace(self, last_reply="reference", columns=replace(self.columns, history=None))
        for row in rows:
            with suppress(Unusable):
                if (reading := hiding.read(row, 0)).hides_a_reply:
                    yield read_messages(value_at(row, self.columns.prompt))[-1], reading.answer

    def _no_prompt(self) -> Unusable:
        place = self.columns.prompt or self.columns.template
        return Unusable(f"no text or messages in '{place}' (see data.prompt_column)")


def _optional_value(reading: Reading, row: Row, column: str | None) -> Any:
    """Returns the value of a column that a row may leave empty, or None if it was saved as "nan" or the like."""
    if is_missing_as_text(value := value_at(row, column)):
        reading.extras += (MISSING_AS_TEXT,)
        return None
    return value


def _new_text(reading: Reading, row: Row, column: str | None, known: str) -> str:
    """Returns the column's text, or "" if it is empty or `known` already contains it."""
    if column is None or is_empty(value := _optional_value(reading, row, column)):
        return ""
    text = plain_text(value)
    if text.strip() == known.strip() or (len(text) >= _SHORTEST_QUOTE and text.strip() in known):
        return ""
    reading.extras += (f"the column '{column}'",)
    return text


def _was_plain(value: Any, messages: Messages) -> bool:
    """Whether reading the conversation took nothing more than decoding JSON and joining text parts."""
    if isinstance(value, str) and not value.startswith('[{"') and not value.startswith("[{ "):
        return False
    if not isinstance(given := decoded(value), list) or not all(isinstance(old, dict) for old in given):
        return False
    last_asked = max((i for i, message in enumerate(messages) if message["role"] != "assistant"), default=-1)
    pairs = list(zip(given, messages, strict=True))
    if any(old.get("content") is None or old["role"] != new["role"] for old, new in pairs):
        return False
    return all(old | {"content": new["content"]} == new for old, new in pairs[: last_asked + 1])
