"""The `llm-rl` command. Results go to standard output, and everything else to standard error."""

import argparse
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

import llm_rl


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    if extra:  # argparse cannot place overrides that come after an option
        if not hasattr(arguments, "overrides") or any(word.startswith("-") for word in extra):
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        arguments.overrides = [*arguments.overrides, *extra]
    is_main = os.environ.get("RANK", "0") == "0"
    log = logging.getLogger("llm_rl")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO if is_main else logging.ERROR)
    if not (is_main and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    try:
        with _only_results_on_stdout() as results:
            for line in arguments.command(arguments):
                if is_main:
                    print(line, file=results)
    except (llm_rl.InputError, llm_rl.TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, llm_rl.InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `llm-rl data ... | head`
        return 141
    return 0


def _train(arguments: argparse.Namespace) -> Iterable[str]:
    try:
        result = llm_rl.train(arguments.recipe, arguments.overrides)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the newest checkpoint.", file=sys.stderr)
        raise

    from llm_rl.display import closing_report

    return [closing_report(result)]


def _grade(arguments: argparse.Namespace) -> Iterable[str]:
    from llm_rl.inspection import grade_file

    return grade_file(arguments.file, arguments.format)


def _data(arguments: argparse.Namespace) -> Iterable[str]:
    from llm_rl.inspection import show_data

    return show_data(arguments.source, arguments.overrides, arguments.limit)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("must be a whole number")
    return int(text)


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

    grade = commands.add_parser(
        "grade",
        help="score replies against gold answers",
        description="Apply the math reward to each row, and print its reward, extracted answer and reason.",
    )
    grade.add_argument("file", metavar="FILE", help="rows with completion and answer; - reads JSON Lines from stdin")
    grade.add_argument("--format", choices=["boxed", "tags", "hash", "line"], help="accept answers only in this form")
    grade.set_defaults(command=_grade)

    data = commands.add_parser(
        "data",
        help="print a data source's rows as training will see them",
        description="Print each usable row's prompt and answer, and report the others. "
        "With model.name=NAME, prompt lengths are checked too.",
        epilog="example: llm-rl data '{name: openai/gsm8k, config: main}' --limit 3",
    )
    data.add_argument("source", metavar="SOURCE", help="as for a recipe's data.train")
    data.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="settings such as data.prompt_column"
    )
    data.add_argument("--limit", type=_count, metavar="N", help="print only the first N rows")
    data.set_defaults(command=_data)
    return parser


@contextmanager
def _only_results_on_stdout() -> Iterator[TextIO]:
    """By descriptor, because vLLM, DeepSpeed and gloo write to standard output from Python and from C."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", errors="backslashreplace") as results:
        os.dup2(2, 1)
        try:
            yield results
        finally:
            sys.stdout.flush()
            os.dup2(results.fileno(), 1)
