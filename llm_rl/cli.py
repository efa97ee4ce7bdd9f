"""The `llm-rl` command. Results go to standard output, and everything else to standard error."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import llm_rl


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    is_main = os.environ.get("RANK", "0") == "0"
    log = logging.getLogger("llm_rl")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO if is_main else logging.ERROR)
    if not (is_main and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with _libraries_print_to_stderr():
            report = arguments.command(arguments)
    except (llm_rl.InputError, llm_rl.TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, llm_rl.InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the newest checkpoint.", file=sys.stderr)
        return 130
    if is_main:
        print(report)
    return 0


def _train(arguments: argparse.Namespace) -> str:
    result = llm_rl.train(arguments.recipe, arguments.overrides)

    from llm_rl.display import closing_report

    return closing_report(result)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="llm-rl", description=llm_rl.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train = commands.add_parser(
        "train",
        help="train a model, or resume its run",
        description="Train a model. The same command again resumes from the newest checkpoint.",
        epilog="example: llm-rl train quickstart run.steps=10 'model.lora={rank: 16}'",
    )
    train.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe such as quickstart")
    train.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="the value is YAML")
    train.set_defaults(command=_train)
    return parser


@contextmanager
def _libraries_print_to_stderr() -> Iterator[None]:
    """By descriptor, because vLLM, DeepSpeed and gloo write to standard output from Python and from C."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
