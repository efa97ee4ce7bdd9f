"""The `llm-rl` program: it picks the command, prints its results, and turns errors into exit statuses.

Each command is a module named `NAME_command.py` with two functions:

- `add_arguments(parser)` declares its options.
- `run(arguments)` returns the lines for standard output. Everything else goes to standard error.

A command imports torch and other slow libraries inside `run`, so that its help and its usage errors come at once.
"""

import argparse
import importlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn, TextIO

import llm_rl
from llm_rl.errors import Interrupted

COMMANDS = {
    "train": "train a model, or resume its run",
    "check": "validate a run and estimate its memory and disk, without loading weights",
    "sampler": "start a vLLM server for a run to sample from",
    "eval": "score and compare models, checkpoints or whole runs",
    "export": "write a plain Hugging Face model, with any adapter merged",
    "serve": "run the job API and the page that shows runs",
    "grade": "score replies against gold answers",
    "data": "print a data source's rows as training will see them",
}

_SHUTDOWN_SECONDS = 30


def run() -> NoReturn:
    """Runs the program and exits. This is the entry point.

    It forces the exit after a while, because Python would otherwise wait for any thread that a reward left hanging.
    """
    status = main()
    sys.stderr.flush()
    deadline = threading.Timer(_SHUTDOWN_SECONDS, os._exit, [status])
    deadline.daemon = True
    deadline.start()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line. Returns 0, 2 for bad input, 1 for a run that had to stop, or 128 plus a signal's number."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = _program_parser().parse_args(words[:1]).command
    command = importlib.import_module(f"llm_rl.cli.{name}_command")
    parser = argparse.ArgumentParser(prog=f"llm-rl {name}")
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(words[1:])  # overrides may come before, between and after options

    is_main_rank = os.environ.get("RANK", "0") == "0"
    _set_up_logging(is_main_rank)
    try:
        with _only_results_on_stdout() as results:
            for line in command.run(arguments):
                if is_main_rank:
                    print(line, file=results, flush=True)
    except (llm_rl.InputError, llm_rl.TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, llm_rl.InputError) else 1
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.args[0] if isinstance(interrupt, Interrupted) else signal.SIGINT)
    except BrokenPipeError:  # as in `llm-rl data ... | head`
        return 128 + signal.SIGPIPE
    return 0


def _program_parser() -> argparse.ArgumentParser:
    """Returns the parser of the first word: `--help`, `--version` or a command's name."""
    parser = argparse.ArgumentParser(prog="llm-rl", description=llm_rl.__doc__)
    parser.add_argument("--version", action="version", version=f"llm-rl {llm_rl.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _set_up_logging(is_main_rank: bool) -> None:
    log = logging.getLogger("llm_rl")
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(logging.INFO if is_main_rank else logging.ERROR)
    if not (is_main_rank and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


@contextmanager
def _only_results_on_stdout() -> Iterator[TextIO]:
    """Yields the real standard output, and sends whatever else is written there to standard error.

    It redirects the file descriptor, because vLLM, DeepSpeed and gloo print from C as well as from Python.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", errors="backslashreplace") as results:
        os.dup2(2, 1)
        try:
            yield results
        finally:
            with suppress(ValueError):  # a reward may have closed it
                sys.stdout.flush()
            os.dup2(results.fileno(), 1)
