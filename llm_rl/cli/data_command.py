"""`llm-rl data`: prints a data source's rows as training will see them. It needs torch only with `model.name`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING

from llm_rl.cli.arguments import whole_number

if TYPE_CHECKING:
    from llm_rl.config.schema import Recipe
    from llm_rl.data.problems import Problems
    from llm_rl.records import Prompt

_NO_MODEL = "-"


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = (
        "Print each usable row's prompt and answer, and report the other rows. "
        "With model.name=NAME, prompt lengths are checked too."
    )
    parser.epilog = "example: llm-rl data '{name: openai/gsm8k, config: main}' --limit 3"
    parser.add_argument("source", metavar="SOURCE", help="anything that a recipe's data.train takes")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="settings such as data.prompt_column"
    )
    parser.add_argument("--limit", type=whole_number, metavar="N", help="print only the first N rows")


def run(arguments: Namespace) -> Iterable[str]:
    """Returns a line of JSON for each usable row."""
    from llm_rl.config.recipe_files import load_recipe, parse_source

    tree = {"model": {"name": _NO_MODEL}, "data": {"train": parse_source(arguments.source)}}
    recipe = load_recipe(tree, arguments.overrides)
    prompts = islice(chain.from_iterable(_load_sources(recipe)), arguments.limit)
    return (_as_json(prompt, recipe.data.system_prompt) for prompt in prompts)


def _load_sources(recipe: "Recipe") -> "list[Problems]":
    """Returns the usable rows of each source, and logs the rows that were dropped."""
    from llm_rl.data.problems import load_problems
    from llm_rl.data.rendering import Renderer
    from llm_rl.rewards.scope import gold_demand, report_source
    from reward_models import gold_answer

    rewards = []
    if "rewards" in recipe.model_fields_set:  # they decide which rows need a gold answer
        from llm_rl.rewards.building import build_rewards, reward_errors_as_input

        with reward_errors_as_input():
            rewards = build_rewards(recipe.rewards, recipe.sampling.max_new_tokens)
    sources = []
    for source in recipe.data.train:
        demand = gold_demand(rewards, source) if rewards else (None, False)
        problems = load_problems(source, recipe.data, "SOURCE", "train", gold_answer, *demand)
        if recipe.model.name != _NO_MODEL:
            from llm_rl.policy.description import describe_model, room_for_prompt

            model = describe_model(recipe.model.name)
            problems, _ = Renderer(recipe.data, model.tokenizer).within(problems, room_for_prompt(recipe, model))
        report_source(problems, rewards)
        sources.append(problems)
    return sources


def _as_json(prompt: "Prompt", system_prompt: str | None) -> str:
    from llm_rl.data.chat_text import with_system_prompt
    from reward_models.functions import as_messages

    content = with_system_prompt(prompt.content, system_prompt) if system_prompt else prompt.content
    if prompt.prefill:
        content = [*as_messages(content), {"role": "assistant", "content": prompt.prefill}]
    tools = {"tools": prompt.tools} if prompt.tools else {}
    return json.dumps({"prompt": content, **tools, "answer": prompt.answer}, default=str)
