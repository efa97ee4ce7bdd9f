"""Reading a data source into rows."""

import json
from pathlib import Path
from typing import Any

from llm_rl.config import Source
from llm_rl.data.arithmetic import SPLITS, arithmetic_rows
from llm_rl.errors import InputError, briefly

Row = dict[str, Any]

_JSON_LINES = (".jsonl", ".ndjson")
_OTHER_FILES = (".json", ".csv", ".tsv", ".parquet", ".txt", ".gz", ".arrow")


def read_rows(source: Source, key: str, default_split: str) -> list[Row]:
    """`key` is the recipe's name for the source, for messages."""
    split, path = source.split or default_split, Path(source.name)
    if source.name == "arithmetic":
        if split not in SPLITS:
            raise InputError(f"arithmetic has no split '{split}'. Set {key}.split to train or test.")
        return arithmetic_rows(split)
    if path.is_file():
        if source.config or source.split:
            raise InputError(f"The file {path} has no configs or splits. Give {key} the path alone.")
        if path.suffix.lower() not in _JSON_LINES:
            raise InputError(f"Cannot read {path}. Save it as JSON Lines (.jsonl, one object a line) and set {key}.")
        return _json_lines(path)
    looks_like_path = path.suffix.lower() in _JSON_LINES + _OTHER_FILES or source.name.startswith((".", "/"))
    if looks_like_path and not path.exists():
        raise InputError(f"There is no file {path.absolute()}. Correct {key}; a relative path starts at {Path.cwd()}.")
    return _hub_rows(source, key, split)


def _json_lines(path: Path) -> list[Row]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (UnicodeDecodeError, OSError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}.") from None
    rows = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}, is not JSON: {error}. Put one object on each line.") from None
        if not isinstance(row, dict):
            raise InputError(f'{path}, line {number}, must be an object such as {{"prompt": "...", "answer": "..."}}.')
        rows.append(row)
    return rows


def _hub_rows(source: Source, key: str, split: str) -> list[Row]:
    import datasets

    try:
        return datasets.load_dataset(source.name, source.config, split=split).to_list()
    except Exception as error:  # datasets, its hub client and pyarrow share no base class for their errors
        raise InputError(
            f"Cannot load the dataset '{source.name}': {briefly(error)}\n"
            f"Set {key} to a .jsonl file, to arithmetic, or to a hub dataset such as "
            "'{name: openai/gsm8k, config: main, split: train}'."
        ) from None
