"""The `llm-rl` command. Results go to standard output, and everything else to standard error."""

import argparse
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

import llm_rl
from llm_rl.errors import Interrupted

if TYPE_CHECKING:
    from llm_rl.config.schema import Recipe


_SHUTDOWN_SECONDS = 30


def run() -> NoReturn:
    """The program. Python would wait for ever for a thread that a reward left hanging."""
    status = main()
    sys.stderr.flush()
    deadline = threading.Timer(_SHUTDOWN_SECONDS, os._exit, [status])
    deadline.daemon = True
    deadline.start()
    sys.exit(status)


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
                    print(line, file=results, flush=arguments.command is _serve)
    except (llm_rl.InputError, llm_rl.TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, llm_rl.InputError) else 1
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.args[0] if isinstance(interrupt, Interrupted) else signal.SIGINT)
    except BrokenPipeError:  # as in `llm-rl data ... | head`
        return 141
    return 0


def _train(arguments: argparse.Namespace) -> Iterable[str]:
    try:
        result = llm_rl.train(arguments.recipe, arguments.overrides)
    except KeyboardInterrupt:
        logging.getLogger("llm_rl").info("Interrupted. The same command resumes from the newest checkpoint.")
        raise

    from llm_rl.training.display import closing_report

    return [closing_report(result)]


def _check(arguments: argparse.Namespace) -> Iterable[str]:
    recipe = _recipe(arguments)

    from llm_rl.cli.check import check_recipe
    from llm_rl.rewards.building import reward_errors_as_input

    with reward_errors_as_input():
        yield from check_recipe(recipe, arguments.config_file, arguments.num_processes, arguments.gpu_memory)


def _eval(arguments: argparse.Namespace) -> Iterable[str]:
    options = {key: value for key, value in vars(arguments).items() if key not in ("command", "set")}
    try:
        return [str(llm_rl.evaluate(**options, overrides=arguments.set))]
    except KeyboardInterrupt:
        logging.getLogger("llm_rl").info("Interrupted. The same command goes on from the last finished batch.")
        raise


def _export(arguments: argparse.Namespace) -> Iterable[str]:
    from llm_rl.evaluation.export import export_model

    return [str(export_model(arguments.source, Path(arguments.dir).expanduser(), arguments.dtype))]


def _serve(arguments: argparse.Namespace) -> Iterable[str]:
    from llm_rl.service.host import Host
    from llm_rl.service.serving import serve

    offers = arguments.model, arguments.reward, arguments.devices, arguments.launch, arguments.runs
    return serve(Host.of(arguments.dir, *offers), arguments.host, arguments.port)


def _sampler(arguments: argparse.Namespace) -> Iterable[str]:
    recipe = _recipe(arguments)

    from llm_rl.planning.resuming import Past
    from llm_rl.runs.folder import RunFolder
    from llm_rl.sampling.servers.launching import become_server

    become_server(recipe, arguments.host, arguments.port, Past.of(RunFolder(recipe.run.dir)).revisions)


def _recipe(arguments: argparse.Namespace) -> "Recipe":
    from llm_rl.config.recipe_files import load_recipe

    return load_recipe(arguments.recipe, arguments.overrides)


def _grade(arguments: argparse.Namespace) -> Iterable[str]:
    from llm_rl.cli.inspection import grade_file

    return grade_file(arguments.file, arguments.format)


def _data(arguments: argparse.Namespace) -> Iterable[str]:
    from llm_rl.cli.inspection import show_data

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
    train.set_defaults(command=_train)

    check = commands.add_parser(
        "check",
        help="validate a run and estimate its memory and disk, loading no weights",
        description="Check the recipe, data, rewards and launch config, show a prompt, and estimate memory and disk.",
        epilog="example: llm-rl check gsm8k-spo --num_processes 4 --gpu-memory 80",
    )
    check.add_argument("--config_file", "--config-file", metavar="FILE", help="as for accelerate launch")
    check.add_argument("--num_processes", "--num-processes", type=_count, metavar="N", help="as for accelerate launch")
    check.add_argument("--gpu-memory", type=float, metavar="GIB", help="estimate for such GPUs, not for this machine")
    check.set_defaults(command=_check)

    sampler = commands.add_parser(
        "sampler",
        help="start a vLLM server for a run to sample from",
        description="Start the vLLM server that a recipe needs. "
        "To listen beyond loopback, set LLM_RL_SAMPLER_KEY here and for the trainer.",
        epilog="example: CUDA_VISIBLE_DEVICES=1 llm-rl sampler gsm8k-spo",
    )
    sampler.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    sampler.add_argument("--port", type=_count, default=8000, help="default: %(default)s")
    sampler.set_defaults(command=_sampler)

    for command in (train, check, sampler):
        command.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe such as quickstart")
        command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="the value is YAML")

    evaluate = commands.add_parser(
        "eval",
        help="score and compare models, checkpoints or whole runs",
        description="Score each target with 95% intervals, and say which differences are real. "
        "A run's prompts, rewards, length limit and held-out data are the defaults for its checkpoints.",
        epilog="example: llm-rl eval runs/quickstart --samples 8 --json scores.json --plot scores.png",
    )
    evaluate.add_argument("targets", metavar="TARGET", nargs="+", help="a model, adapter, checkpoint or run")
    evaluate.add_argument(
        "--data",
        metavar="SOURCE",
        nargs="+",
        action="extend",
        help="gsm8k, math500, aime2024, aime2025, or any source of a recipe",
    )
    evaluate.add_argument("--samples", type=_count, default=1, metavar="N", help="replies to each problem; default: 1")
    evaluate.add_argument("--limit", type=_count, metavar="N", help="evenly spaced problems; default: all")
    evaluate.add_argument("--max-new-tokens", type=_count, metavar="N", help="default: the run's, or 512")
    evaluate.add_argument("--temperature", type=float, metavar="T", help="default: 0 for one sample; the run's, or 1")
    evaluate.add_argument("--top-p", type=float, default=1.0, metavar="P", help="default: 1")
    evaluate.add_argument("--seed", type=_count, default=0, metavar="N", help="default: 0")
    evaluate.add_argument("--json", metavar="FILE", help="write the results, with every reply and setting")
    evaluate.add_argument("--plot", metavar="FILE", help="draw the scores over steps, as .png, .svg or .pdf")
    evaluate.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="key=value", help="such as data.system_prompt"
    )
    evaluate.set_defaults(command=_eval)

    export = commands.add_parser(
        "export",
        help="write a plain Hugging Face model, with any adapter merged",
        description="Write a model with its tokenizer, chat template, and a card with the recipe and scores.",
    )
    export.add_argument("source", metavar="RUN_OR_CHECKPOINT", help="a run stands for its last checkpoint")
    export.add_argument("dir", metavar="DIR", help="a new or empty folder")
    export.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: as trained; float32 for an adapter")
    export.set_defaults(command=_export)

    serve = commands.add_parser(
        "serve",
        help="run the job API and the page that shows runs",
        description="Serve OpenAI's fine-tuning API, a queue of jobs, and a page to watch them. "
        "The token comes from LLM_RL_API_KEY, or is made and printed.",
        epilog="example: llm-rl serve --devices 0,1 2,3 --model Qwen/Qwen2.5-1.5B-Instruct",
    )
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=_count, default=8080, help="default: %(default)s")
    serve.add_argument("--dir", default="llm-rl-service", help="for files, jobs and the database; default: %(default)s")
    serve.add_argument("--launch", metavar="CONFIG", help="an accelerate config, or a shipped one such as zero3")
    for name, metavar, meaning in (
        ("--devices", "GPUS", "sets such as 0,1, each of which runs one job at a time; default: one job"),
        ("--model", "[NAME=]MODEL", "a model that jobs may name; default: those of the shipped recipes"),
        ("--reward", "[NAME=]FILE:FUNCTION", "a Python reward that jobs may name; default: none"),
        ("--runs", "DIR", "a folder of runs to show on the page; default: runs"),
    ):
        serve.add_argument(name, nargs="+", action="extend", default=[], metavar=metavar, help=meaning)
    serve.set_defaults(command=_serve)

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
            with suppress(ValueError):  # a reward may have closed it
                sys.stdout.flush()
            os.dup2(results.fileno(), 1)
