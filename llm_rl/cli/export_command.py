"""`llm-rl export`: writes a plain Hugging Face model, with any adapter merged."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Write a model with its tokenizer, its chat template, and a card with the recipe and scores."
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", help="for a run, its last checkpoint is exported")
    parser.add_argument("dir", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: as trained; float32 for an adapter")


def run(arguments: Namespace) -> Iterable[str]:
    """Exports the model, and returns the name of its folder."""
    from llm_rl.evaluation.export import export_model

    return [str(export_model(arguments.source, Path(arguments.dir).expanduser(), arguments.dtype))]
