"""A source's usable rows. One pass checks them all; a row becomes a prompt only when it is needed."""

import hashlib
import json
import logging
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from llm_rl.config.schema import DataConfig, Layout, Source
from llm_rl.data.cells import Unusable, canonical, is_empty
from llm_rl.data.columns import ANSWER_NAMES, PROMPT_NAMES, GoldReader, find_columns
from llm_rl.data.gym.source import gym_gold, gym_layout, is_gym
from llm_rl.data.lost_backslashes import has_lost_backslashes, prompt_with_backslashes
from llm_rl.data.repeats import problem_keys, repeat_key, whole_key
from llm_rl.data.row_reader import Reading, RowReader
from llm_rl.data.sheets import check_sheet_row
from llm_rl.data.sources import Table, open_table
from llm_rl.data.templated import looks_templated
from llm_rl.errors import InputError, printable
from llm_rl.records import Prompt
from reward_models.backslashes import with_backslashes
from reward_models.functions import text_of

log = logging.getLogger(__name__)

_SECOND_LETTER = re.compile(r"\b[Bb]\b", re.ASCII)
_SAMPLE_ROWS = 50
_NAMED_ROWS = 5
_NAMED_COLUMNS = 30
_TOOL_INSTRUCTION_BYTES = 2048
_ENTRY = np.dtype([(name, "u8") for name in ("row", "key", "question", "whole", "size", "has_gold", "is_templated")])


@dataclass(frozen=True)
class Problems:
    """The usable rows of one source. `problems[i]` is a `Prompt`, without token ids."""

    table: Table
    reader: RowReader
    entries: np.ndarray
    """A structured array with one record for each problem. The fields are:

    - `row`: its index in the table.
    - `key`, `question`, `whole`: hashes of the problem, of the question, and of the whole prompt (see repeats.py).
    - `size`: a bound on the bytes of its text.
    - `has_gold`, `is_templated`: whether it has a gold answer, and has already been through a chat template.
    """
    digest: str
    """A hash of the rows. It ignores the file's path, and token ids, because some templates write today's date."""
    shapes: list[Prompt] = field(default_factory=list)
    """One example prompt for each sequence of roles, with and without a prefill."""
    dropped: dict[str, list[int]] = field(default_factory=dict)
    """The numbers of the rows that were dropped, by reason."""
    extras: dict[str, int] = field(default_factory=dict)
    """How many rows had each of `Reading.extras`."""
    hidden_replies: int = 0
    """How many rows end with a reference reply."""
    lost_backslashes: list[int] = field(default_factory=list)
    """The numbers of the rows whose prompts have lost LaTeX backslashes."""
    restores_backslashes: bool = True
    unused_columns: tuple[str, ...] = ()
    weight: float | None = None
    rewards: tuple[str, ...] | None = None
    """The names of the rewards that apply to this source, or None for all."""

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Prompt:
        """Returns the prompt, without token ids."""
        entry = self.entries[index]
        row = self.table[int(entry["row"])]
        number = int(entry["row"]) + 1
        reading = self.reader.read(row, number)
        if self.restores_backslashes:  # not in `scan`, because that would change the keys that stored runs hold
            reading.content = prompt_with_backslashes(reading.content)
            reading.prefill = with_backslashes(reading.prefill)
        return Prompt(
            reading.content,
            [],
            reading.answer,
            dict(row),
            f"{self.table.name}, row {number}",
            tools=reading.tools,
            prefill=reading.prefill,
            was_text=reading.was_text,
            rewards=self.rewards,
            keys=tuple(dict.fromkeys([int(entry["key"]), int(entry["whole"])])),
        )

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def select(self, which: np.ndarray) -> "Problems":
        """Returns only the problems that a mask or an array of indices picks."""
        return replace(self, entries=self.entries[which])

    def drop(self, indices: Sequence[int], reason: str) -> "Problems":
        """Returns the problems without those at `indices`, and records `reason` for the report."""
        if not indices:
            return self
        numbers = sorted(int(row) + 1 for row in self.entries["row"][list(indices)])
        return replace(self, entries=np.delete(self.entries, indices), dropped=self.dropped | {reason: numbers})

    def rows_without_gold(self) -> list[int]:
        """Returns their row numbers, counted from 1."""
        return (self.entries["row"][self.entries["has_gold"] == 0] + 1).tolist()

    def report(self, read_by_rewards: Collection[str] = ()) -> None:
        """Logs which rows were dropped and which columns are unused. Raises InputError if no row is left."""
        name = self.table.name
        reasons = "; ".join(f"{len(numbers)} with {why}: {name_rows(numbers)}" for why, numbers in self.dropped.items())
        if not len(self):
            raise InputError(f"{name} has no usable row: {reasons}.")
        if reasons:
            log.warning("%s: dropped %d of %d rows: %s.", name, len(self.table) - len(self), len(self.table), reasons)
        if self.extras:
            counts = ", ".join(f"{extra} ({count})" for extra, count in self.extras.items())
            log.info("%s: rows were read with %s.", name, counts)
        if self.hidden_replies:
            log.info("%s: %d rows end with a reply, which the model will not see.", name, self.hidden_replies)
        if self.lost_backslashes and self.restores_backslashes:
            rows = name_rows(self.lost_backslashes)
            log.warning("%s: restored LaTeX backslashes that had become control characters: %s.", name, rows)
        if unused := [column for column in self.unused_columns if column not in read_by_rewards]:
            log.warning(
                "%s: unused columns: %s. To show one to the model, name it in data.template.",
                name, printable(", ".join(unused[:_NAMED_COLUMNS])) + (", ..." if unused[_NAMED_COLUMNS:] else ""),
            )  # fmt: skip
        if self._lacks_options():
            log.warning(
                "%s: the answers are letters, but the prompts list no options. Put those in a column named options.",
                name,
            )
        distinct = len(np.unique(self.entries["whole"]))
        if distinct < len(self):
            log.warning("%s repeats prompts: its %d rows hold %d distinct ones.", name, len(self), distinct)

    def _lacks_options(self) -> bool:
        sample = [self[index] for index in range(0, len(self), len(self) // _SAMPLE_ROWS + 1)]
        bare = [p for p in sample if p.answer in tuple("ABCDE") and not _SECOND_LETTER.search(text_of(p.content))]
        return len(bare) > len(sample) / 2


def load_problems(
    source: Source,
    config: DataConfig,
    key: str,
    default_split: str,
    read_gold: GoldReader,
    needs_gold: bool | None,
    keeps_all: bool = False,
) -> Problems:
    """Opens the source and returns its usable rows. See `open_table` and `scan` for the arguments."""
    layout = Layout(**{name: getattr(source, name) or getattr(config, name) for name in Layout.model_fields})
    if is_gym(source):
        layout = gym_layout(layout)
        read_gold = gym_gold
    chosen = [canonical(column) for column in (layout.prompt_column, layout.answer_column) if column]
    table = open_table(source, key, default_split, [*PROMPT_NAMES, *ANSWER_NAMES, *chosen])
    problems = scan(table, layout, read_gold, needs_gold, keeps_all)
    if is_gym(source):  # its extra column is read by the reward
        problems = replace(problems, unused_columns=())
    return replace(problems, weight=source.weight, rewards=tuple(source.rewards) if source.rewards else None)


def scan(
    table: Table, layout: Layout, read_gold: GoldReader, needs_gold: bool | None, keeps_all: bool = False
) -> Problems:
    """Checks every row of the table, and returns the usable ones.

    With `needs_gold` True, the table must have an answer column. With True or None, rows with no usable answer in that
    column are dropped, unless `keeps_all` is set. With False, answers are optional.
    """
    if not len(table):
        raise InputError(f"{table.name} has no rows. It needs at least one prompt.")
    sample = [table[index] for index in range(0, len(table), max(1, len(table) // _SAMPLE_ROWS))]
    columns = find_columns(table.name, table.column_names, sample, layout, read_gold, needs_gold)
    reader = RowReader.of(table, sample, columns, layout, read_gold, needs_gold)
    drops_without_gold = needs_gold is not False and columns.answer is not None and not keeps_all
    no_gold = f"no usable gold answer in '{columns.answer}' (see data.answer_column)"
    no_gold = no_gold.replace("answer in", "answer, or none of its options, in") if columns.options else no_gold
    unused = [name for name in table.column_names if name not in columns.used()]
    still_empty = unused

    entries = array("Q")
    answers = array("q")
    digest = hashlib.sha256(repr(columns).encode())
    shapes: dict[tuple[tuple[str, ...], bool], int] = {}
    dropped: dict[str, list[int]] = defaultdict(list)
    extras: Counter[str] = Counter()
    hidden_replies = 0
    lost_backslashes = []
    for index, row in enumerate(table):
        digest.update(ascii(row).encode())
        if still_empty:
            still_empty = [name for name in still_empty if is_empty(row.get(name))]
        try:
            if table.is_sheet:
                check_sheet_row(row, columns.prompt, rows_after=len(table) - index - 1)
            reading = reader.read(row, index + 1)
            if drops_without_gold and reading.answer is None:
                raise Unusable(no_gold)
        except Unusable as reason:
            dropped[str(reason)].append(index + 1)
            continue
        content = reading.content
        roles = ("user",) if isinstance(content, str) else tuple([message["role"] for message in content])
        shapes.setdefault((roles, bool(reading.prefill)), len(answers))
        if reading.extras:
            extras.update(dict.fromkeys(reading.extras, 1))
        hidden_replies += reading.hides_a_reply
        if has_lost_backslashes(content):
            lost_backslashes.append(index + 1)
        question = repeat_key(content)
        whole = whole_key(question, content, reading.tools, reading.prefill)
        has_gold = reading.answer is not None
        entries.extend((index, question, question, whole, _size(reading), has_gold, looks_templated(content)))
        answers.append(hash(reading.answer) if has_gold else 0)

    found = np.frombuffer(entries, _ENTRY)
    found["key"] = problem_keys(found["question"], found["whole"], np.frombuffer(answers, np.int64))
    problems = Problems(table, reader, found, digest.hexdigest(), [], dropped, dict(extras), hidden_replies)
    return replace(
        problems,
        shapes=[problems[index] for index in shapes.values()],
        lost_backslashes=lost_backslashes,
        unused_columns=tuple(name for name in unused if name not in still_empty),
    )


def name_rows(numbers: list[int]) -> str:
    """Returns "row 3" or "rows 3, 8, ...", for a message."""
    listed = ", ".join(map(str, numbers[:_NAMED_ROWS])) + (", ..." if len(numbers) > _NAMED_ROWS else "")
    return f"row {listed}" if len(numbers) == 1 else f"rows {listed}"


def _size(reading: Reading) -> int:
    """Returns a bound on the bytes that the row adds to a chat template's own."""
    size = len(reading.prefill.encode())
    structures = []
    if isinstance(reading.content, str):
        size += len(reading.content.encode())
    else:
        for message in reading.content:
            size += len(message["content"].encode())
            if len(message) > 2:  # such as tool calls and reasoning
                structures += [value for key, value in message.items() if value and key not in ("role", "content")]
    if structures or reading.tools:  # a template may indent them and add instructions for using them
        size += len(json.dumps([structures, reading.tools], indent=4, default=str)) + _TOOL_INSTRUCTION_BYTES
    return size
