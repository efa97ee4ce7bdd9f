"""`llm-rl grade` and `llm-rl data`: what the math reward and the data reader make of a file. Neither needs torch."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import reward_models
from llm_rl.config.recipe_files import load_recipe, parse_source
from llm_rl.config.schema import Source
from llm_rl.data.cells import canonical, value_at
from llm_rl.data.chat_text import with_system_prompt
from llm_rl.data.columns import ANSWER_NAMES, PROMPT_NAMES
from llm_rl.data.problems import load_problems
from llm_rl.data.rendering import Renderer
from llm_rl.data.sources import open_table
from llm_rl.errors import InputError
from llm_rl.rewards.scope import gold_demand, report_source
from reward_models.functions import as_messages, text_of

log = logging.getLogger(__name__)


def grade_file(path: str, format: reward_models.Format | None) -> Iterator[str]:
    table = open_table(Source(name=path), "FILE", "train", ["completion", *ANSWER_NAMES])
    names = {canonical(name): name for name in table.column_names}
    if not len(table) or not {"completion", "answer"} <= names.keys():
        raise InputError(
            f"{path} needs rows with 'completion' and 'answer'. Its columns are: {', '.join(names) or 'none'}."
        )
    question_column = next((names[name] for name in PROMPT_NAMES if name in names), None)
    correct = 0.0
    for number, row in enumerate(table, start=1):
        reply, question = (
            _text(value_at(row, c), f"{path}, row {number}") for c in (names["completion"], question_column)
        )
        truncated = str(value_at(row, names.get("truncated"))).lower() in ("true", "1")
        verdict = reward_models.grade(reply, row.get(names["answer"]), truncated, format, question)
        correct += verdict.reward or 0
        yield json.dumps(asdict(verdict))
    log.info("%d of %d rows are correct.", correct, len(table))


def show_data(source: str, overrides: Sequence[str], limit: int | None) -> Iterator[str]:
    recipe = load_recipe({"model": {"name": "-"}, "data": {"train": parse_source(source)}}, overrides)
    config, sources = recipe.data, []
    rewards = []
    if "rewards" in recipe.model_fields_set:  # they decide which rows need a gold answer
        from llm_rl.rewards.building import build_rewards, reward_errors_as_input

        with reward_errors_as_input():
            rewards = build_rewards(recipe.rewards, recipe.sampling.max_new_tokens)
    for entry in config.train:
        demand = gold_demand(rewards, entry) if rewards else (None, False)
        problems = load_problems(entry, config, "SOURCE", "train", reward_models.gold_answer, *demand)
        if recipe.model.name != "-":
            from llm_rl.policy.description import describe_model, room_for_prompt

            model = describe_model(recipe.model.name)
            problems, _ = Renderer(config, model.tokenizer).within(problems, room_for_prompt(recipe, model))
        report_source(problems, rewards)
        sources.append(problems)
    for prompt in islice((prompt for problems in sources for prompt in problems), limit):
        content = with_system_prompt(prompt.content, config.system_prompt) if config.system_prompt else prompt.content
        if prompt.prefill:
            content = [*as_messages(content), {"role": "assistant", "content": prompt.prefill}]
        tools = {"tools": prompt.tools} if prompt.tools else {}
        yield json.dumps({"prompt": content, **tools, "answer": prompt.answer}, default=str)


def _text(value: Any, place: str) -> str:
    try:
        return text_of(value) if isinstance(value, list | dict) else "" if value is None else str(value)
    except (TypeError, LookupError):
        raise InputError(f"{place} has a list that is not one of messages with 'role' and 'content'.") from None
