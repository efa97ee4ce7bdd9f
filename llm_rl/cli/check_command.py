"""`llm-rl check`: validates a run and estimates its memory and disk, without loading weights."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from llm_rl.cli.arguments import add_recipe, whole_number


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = (
        "Check the recipe, data, rewards and launch config, show a prompt, and estimate memory and disk."
    )
    parser.epilog = "example: llm-rl check gsm8k-spo --num_processes 4 --gpu-memory 80"
    add_recipe(parser)
    parser.add_argument("--config_file", "--config-file", metavar="FILE", help="as for accelerate launch")
    parser.add_argument(
        "--num_processes", "--num-processes", type=whole_number, metavar="N", help="as for accelerate launch"
    )
    parser.add_argument(
        "--gpu-memory", type=float, metavar="GIB", help="estimate for GPUs of this size instead of this machine"
    )


def run(arguments: Namespace) -> Iterable[str]:
    """Yields the report, line by line."""
    from llm_rl.config.recipe_files import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)  # before torch loads, to report a typo at once

    from llm_rl.planning.check_report import check_recipe
    from llm_rl.rewards.building import reward_errors_as_input

    with reward_errors_as_input():
        yield from check_recipe(recipe, arguments.config_file, arguments.num_processes, arguments.gpu_memory)
