"""`llm-rl sampler`: starts a vLLM server for a run to sample from."""

from argparse import ArgumentParser, Namespace
from typing import NoReturn

from llm_rl.cli.arguments import add_address, add_recipe


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = (
        "Start the vLLM server that a recipe needs. "
        "To accept connections from other machines, set LLM_RL_SAMPLER_KEY here and for the trainer."
    )
    parser.epilog = "example: CUDA_VISIBLE_DEVICES=1 llm-rl sampler gsm8k-spo"
    add_recipe(parser)
    add_address(parser, default_port=8000)


def run(arguments: Namespace) -> NoReturn:
    """Replaces this process with the server."""
    from llm_rl.config.recipe_files import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)  # before torch loads, to report a typo at once

    from llm_rl.planning.resuming import Past
    from llm_rl.runs.folder import RunFolder
    from llm_rl.sampling.servers.launching import become_server

    become_server(recipe, arguments.host, arguments.port, Past.of(RunFolder(recipe.run.dir)).revisions)
