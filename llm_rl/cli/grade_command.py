"""`llm-rl grade`: applies the math reward to a file of replies. It does not need torch."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, get_args

import reward_models
from llm_rl.errors import InputError
from reward_models.functions import text_of

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Apply the math reward to each row, and print its reward, extracted answer and reason."
    parser.add_argument("file", metavar="FILE", help="rows with completion and answer; - reads JSON Lines from stdin")
    parser.add_argument("--format", choices=get_args(reward_models.Format), help="accept answers only in this format")


def run(arguments: Namespace) -> Iterable[str]:
    """Yields each row's verdict as a line of JSON."""
    from llm_rl.config.schema import Source
    from llm_rl.data.cells import canonical, value_at
    from llm_rl.data.columns import ANSWER_NAMES, PROMPT_NAMES
    from llm_rl.data.sources import open_table

    path = arguments.file
    table = open_table(Source(name=path), "FILE", "train", ["completion", *ANSWER_NAMES])
    columns = {canonical(name): name for name in table.column_names}
    if not len(table) or not {"completion", "answer"} <= columns.keys():
        raise InputError(
            f"{path} needs rows with 'completion' and 'answer'. Its columns are: {', '.join(columns) or 'none'}."
        )
    question_column = next((columns[name] for name in PROMPT_NAMES if name in columns), None)
    correct = 0.0
    for number, row in enumerate(table, start=1):
        place = f"{path}, row {number}"
        reply = _cell_text(value_at(row, columns["completion"]), place)
        question = _cell_text(value_at(row, question_column), place)
        truncated = str(value_at(row, columns.get("truncated"))).lower() in ("true", "1")
        verdict = reward_models.grade(reply, row.get(columns["answer"]), truncated, arguments.format, question)
        correct += verdict.reward or 0
        yield json.dumps(asdict(verdict))
    log.info("%d of %d rows are correct.", correct, len(table))


def _cell_text(value: Any, place: str) -> str:
    if not isinstance(value, list | dict):
        return "" if value is None else str(value)
    try:
        return text_of(value)
    except (TypeError, LookupError):
        raise InputError(f"{place} has a list whose items are not messages with 'role' and 'content'.") from None
