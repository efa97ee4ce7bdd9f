"""`llm-rl train`: trains a model, or resumes its run."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

import llm_rl
from llm_rl.cli.arguments import add_recipe

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Train a model. Running the same command again resumes from the newest checkpoint."
    parser.epilog = "example: llm-rl train quickstart run.steps=10 'model.lora={rank: 16}'"
    add_recipe(parser)


def run(arguments: Namespace) -> Iterable[str]:
    """Trains, and returns the closing report."""
    try:
        result = llm_rl.train(arguments.recipe, arguments.overrides)
    except KeyboardInterrupt:
        log.info("Interrupted. The same command resumes from the newest checkpoint.")
        raise

    from llm_rl.training.display import closing_report

    return [closing_report(result)]
