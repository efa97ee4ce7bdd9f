"""Sources named `reasoning-gym:TASK`: their options, their rows, and how those become prompts."""

import difflib
import logging
import re
from typing import Any

from llm_rl.config.schema import Layout, Source
from llm_rl.data.gym.generating import generated_rows
from llm_rl.errors import InputError
from llm_rl.records import Row
from reward_models.gym.tasks import REFUSED, TASKS

log = logging.getLogger(__name__)

OFFERED = frozenset(f"reasoning-gym:{task}" for task in TASKS)
_NAME = re.compile(r"reasoning[-_]gym(?::(?P<task>.*))?", re.DOTALL)
_TEMPLATE = "{prompt}\n\nPut your final answer, and nothing else, between <answer> and </answer>."
_DEFAULT_SIZES = {"train": 2000, "test": 200}
_MAX_SIZE = 1_000_000


def is_gym(source: Source) -> bool:
    """Whether the source is named `reasoning-gym:TASK`."""
    return bool(_NAME.fullmatch(source.name))


def gym_layout(layout: Layout) -> Layout:
    """Returns the layout for generated rows.

    Only the template of the user's layout applies, because its other settings are meant for files. That template
    replaces our instruction on how to answer.
    """
    return Layout(prompt_column="question", answer_column="answer", template=layout.template or _TEMPLATE)


def gym_gold(value: Any) -> str:
    """Returns the answer unchanged. The rules for reading a maths answer would reject grids and sentences."""
    return str(value)


def gym_rows(source: Source, key: str, split: str) -> tuple[str, list[Row]]:
    """Returns a name for messages, and the generated rows. `key` is the setting that names the source."""
    if not is_gym(source):
        raise InputError(f"{source.name} takes no options; only reasoning-gym tasks do. Remove them from {key}.")
    task = _task(source.name, key)
    if source.config:
        raise InputError(f"{source.name} has no configs. Give its settings to {key} as options: {{size: 1000}}.")
    if split not in _DEFAULT_SIZES:
        raise InputError(f"{source.name} has no split '{split}'. Set the split of {key} to train or test.")
    options = dict(source.options or {})
    size, seed = options.pop("size", _DEFAULT_SIZES[split]), options.pop("seed", 0)
    if type(size) is not int or not 1 <= size <= _MAX_SIZE:
        raise InputError(f"The size of {source.name} must be a whole number from 1 to {_MAX_SIZE:,} (got {size!r}).")
    if type(seed) is not int:
        raise InputError(f"The seed of {source.name} must be a whole number (got {seed!r}).")
    # Rows are named by their source and number, so sources that differ need different names.
    settings = [f"{option}={value}" for option, value in (source.options or {}).items() if option != "size"]
    name = " ".join(filter(None, [source.name, source.split, *settings]))
    rows = generated_rows(name, {"task": task, "options": options, "split": split, "size": size, "seed": seed})
    if len(rows) < size:
        log.warning("%s ran out of new %s problems after %d of %d.", name, split, len(rows), size)
    return name, rows


def _task(name: str, key: str) -> str:
    task = name.partition(":")[2].strip()
    if task in REFUSED:
        raise InputError(f"{name} is not offered: {REFUSED[task]}. Choose another task for {key}.")
    if task not in TASKS:
        nearest = difflib.get_close_matches(task, TASKS, n=1)
        raise InputError(
            f"llm-rl has no check for a task '{task}'. Set {key} to reasoning-gym:{next(iter(nearest), 'TASK')}."
            + ("" if nearest else f" The tasks are: {', '.join(sorted(TASKS))}.")
        )
    return task
