"""Opening a data source as a table of rows.

A new text format gets an entry in `_TEXT_READERS`, and its suffix in `_KINDS`. A binary format or a built-in generator
gets a branch in `open_table`, as .xlsx and arithmetic have. The service lists the suffixes that it accepts separately:
see docs/development.md.
"""

import gzip
import hashlib
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from llm_rl.config.schema import Source
from llm_rl.data.arithmetic import SPLITS, arithmetic_rows
from llm_rl.data.csv_files import csv_rows
from llm_rl.data.gym.source import gym_rows, is_gym
from llm_rl.data.json_files import json_lines_rows, json_rows
from llm_rl.data.xlsx_files import xlsx_rows
from llm_rl.errors import InputError, briefly
from llm_rl.records import Row

# The reader for each suffix. It takes the open file, its name for messages and likely column names, and returns rows.
_TEXT_READERS: dict[str, Callable[[TextIO, str, Collection[str]], list[Row]]] = {
    ".jsonl": lambda file, name, _: json_lines_rows(file, name),
    ".ndjson": lambda file, name, _: json_lines_rows(file, name),
    ".json": lambda file, name, _: json_rows(file.read(), name),
    ".csv": lambda file, name, expected: csv_rows(file.read(), name, expected),
    ".tsv": lambda file, name, expected: csv_rows(file.read(), name, expected),
}
_KINDS = "a .jsonl, .json, .csv, .tsv, .xlsx or .parquet file"

_BENCHMARKS = {
    "gsm8k": Source(name="openai/gsm8k", config="main"),
    "math500": Source(name="HuggingFaceH4/MATH-500", split="test"),
    "aime2024": Source(name="HuggingFaceH4/aime_2024", split="train"),  # its only split
    "aime2025": Source(name="math-ai/aime25", split="test"),
}


class Table:
    """A source's rows, from a list of dictionaries or a `datasets.Dataset`. A Dataset stays on the disk.

    `name` is for messages. `is_sheet` marks a spreadsheet, whose totals rows are to be dropped.
    """

    def __init__(self, name: str, rows: Any, is_sheet: bool = False) -> None:
        self.name = name
        self.is_sheet = is_sheet
        if hasattr(rows, "features") and hasattr(rows, "__len__"):
            self._rows: Any = rows.with_format(None)
            self.column_names: list[str] = self._rows.column_names
            return
        self._rows = list(rows)
        if not all(isinstance(row, Mapping) for row in self._rows):
            raise InputError(f"{name} must be one split of a datasets.Dataset, or a list of dictionaries.")
        self.column_names = list(dict.fromkeys(column for row in self._rows for column in row))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def __iter__(self) -> Iterator[Row]:
        if isinstance(self._rows, list):
            yield from self._rows
            return
        for batch in self._rows.iter(batch_size=2048):
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))


def open_table(source: Source, key: str, default_split: str, expected: Collection[str] = ()) -> Table:
    """Returns the rows of a file, a folder, a hub dataset or a built-in generator.

    `key` is the setting that names the source, such as "data.train", for messages. `expected` holds likely column
    names, which help to find a spreadsheet's header.
    """
    if is_gym(source) or source.options:
        return Table(*gym_rows(source, key, source.split or default_split))
    if (known := benchmark_named(source.name)) and not Path(source.name).exists():
        source = Source(name=known.name, config=source.config or known.config, split=source.split or known.split)
    split = source.split or default_split
    path = Path(source.name)
    if source.name == "arithmetic":
        if split not in SPLITS:
            raise InputError(f"arithmetic has no split '{split}'. Set the split of {key} to train or test.")
        return Table(f"{source.name} {source.split or ''}".strip(), arithmetic_rows(split))
    if source.name == "-":
        return Table("standard input", json_lines_rows(sys.stdin.buffer, "standard input"))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_file():
        if path.suffix.lower() == ".xlsx" and not source.config:
            rows = xlsx_rows(path, source.split, default_split, expected)
            return Table(f"{source.name} {source.split or ''}".strip(), rows, is_sheet=True)
        if source.config or source.split:
            raise InputError(f"The file {path} has no configs or splits. Set {key} to just the path.")
        if suffix in _TEXT_READERS:
            return Table(source.name, _text_rows(path, suffix, expected), is_sheet=suffix in (".csv", ".tsv"))
        if suffix != ".parquet":
            raise InputError(f"Cannot read {path}. Save it as {_KINDS}, and set {key} to that file.")
    elif not path.exists() and (suffix in (*_TEXT_READERS, ".xlsx", ".parquet") or source.name[0] in "./"):
        raise InputError(f"There is no file {path.absolute()}. Correct {key}; a relative path starts at {Path.cwd()}.")
    try:
        return Table(" ".join(filter(None, (source.name, source.config, source.split))), _dataset(source, split))
    except Exception as error:  # datasets, its hub client and pyarrow share no base class for their errors
        raise InputError(
            f"Cannot load the dataset '{source.name}': {briefly(error.__cause__ or error)}\n"
            f"{key} takes {_KINDS}, arithmetic, or a hub dataset such as "
            "'{name: openai/gsm8k, config: main, split: train}'."
        ) from None


def benchmark_named(name: str) -> Source | None:
    """Returns the hub source of a well-known benchmark, or None. Accepts spellings such as MATH-500 and aime24."""
    return _BENCHMARKS.get(re.sub(r"^aime(?=\d\d$)", "aime20", re.sub(r"[-_ ]", "", name.lower())))


def _text_rows(path: Path, suffix: str, expected: Collection[str]) -> list[Row]:
    """Returns the rows of a text file, which may be gzipped.

    It does not use `datasets`, whose type inference fails on answers of mixed types and turns 025 into 25.
    """
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            return _TEXT_READERS[suffix](file, str(path), expected)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8').") from None
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise InputError(f"{path} is damaged or cut off ({briefly(error)}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {briefly(error)}.") from None


def _dataset(source: Source, split: str) -> Any:
    import datasets
    import pyarrow

    path = Path(source.name)
    if path.is_file():
        # Without a batch size it loads a whole row group at once, and that may be the whole file.
        dataset = datasets.Dataset.from_parquet(source.name, batch_size=8192)
        pyarrow.default_memory_pool().release_unused()
        return dataset
    if not any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        cache = str(Path(datasets.config.HF_DATASETS_CACHE, "folders", _stamp(path))) if path.is_dir() else None
        return datasets.load_dataset(source.name, source.config, split=split, cache_dir=cache)
    saved = datasets.load_from_disk(source.name)
    if isinstance(saved, datasets.DatasetDict) and split not in saved:
        raise ValueError(f"It has no split '{split}', only {', '.join(saved)}.")
    return saved[split] if isinstance(saved, datasets.DatasetDict) else saved


def _stamp(folder: Path) -> str:
    """Returns a hash of the files' paths, sizes and times. Without it, `datasets` may serve a stale cache."""
    files = [(file, file.stat()) for file in sorted(folder.resolve().rglob("*")) if file.is_file()]
    return hashlib.sha256(repr([(file, stat.st_size, stat.st_mtime_ns) for file, stat in files]).encode()).hexdigest()
