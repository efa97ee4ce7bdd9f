"""`llm-rl eval`: scores and compares models, checkpoints or whole runs."""

import logging
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterable
from typing import get_type_hints

import llm_rl
from llm_rl.cli.arguments import whole_number
from llm_rl.evaluation.eval_options import EvaluationOptions, flag_for

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = (
        "Score each target with 95% intervals, and say which differences are real. "
        "A checkpoint uses its run's prompts, rewards, length limit and held-out data by default."
    )
    parser.epilog = "example: llm-rl eval runs/quickstart --samples 8 --json scores.json --plot scores.png"
    parser.add_argument("targets", metavar="TARGET", nargs="+", help="a model, adapter, checkpoint or run")
    parser.add_argument(
        "--data",
        metavar="SOURCE",
        nargs="+",
        action="extend",
        help="gsm8k, math500, aime2024, aime2025, or any data source that a recipe takes",
    )
    types = get_type_hints(EvaluationOptions)
    for name, option in EvaluationOptions.model_fields.items():
        is_integer = types[name] in (int, int | None)
        sentence = str(option.description)
        parser.add_argument(
            flag_for(name),
            type=whole_number if is_integer else float,
            default=SUPPRESS,
            metavar="N" if is_integer else name.split("_")[-1][0].upper(),
            help=sentence[0].lower() + sentence[1:].removesuffix("."),
        )
    parser.add_argument("--json", metavar="FILE", help="write the results, with every reply and setting")
    parser.add_argument("--plot", metavar="FILE", help="draw the scores over steps, as .png, .svg or .pdf")
    parser.add_argument(
        "--set",
        dest="overrides",
        nargs="+",
        action="extend",
        default=[],
        metavar="key=value",
        help="a recipe setting to override, such as data.system_prompt",
    )


def run(arguments: Namespace) -> Iterable[str]:
    """Evaluates, and returns the table of scores. The arguments have the names that `llm_rl.evaluate` takes."""
    try:
        return [str(llm_rl.evaluate(**vars(arguments)))]
    except KeyboardInterrupt:
        log.info("Interrupted. The same command continues from the last finished batch.")
        raise
