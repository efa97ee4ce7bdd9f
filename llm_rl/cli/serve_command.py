"""`llm-rl serve`: runs the job API and the page that shows runs."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from llm_rl.cli.arguments import add_address


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = (
        "Serve OpenAI's fine-tuning API, a queue of jobs, and a page to watch them. "
        "The API token is LLM_RL_API_KEY. If that is not set, a token is generated and printed."
    )
    parser.epilog = "example: llm-rl serve --devices 0,1 2,3 --model Qwen/Qwen2.5-1.5B-Instruct"
    add_address(parser, default_port=8080)
    parser.add_argument(
        "--dir", default="llm-rl-service", help="the folder for files, jobs and the database; default: %(default)s"
    )
    parser.add_argument("--launch", metavar="CONFIG", help="an accelerate config, or a shipped one such as zero3")
    for name, metavar, meaning in (
        ("--devices", "GPUS", "sets of GPUs such as 0,1, each of which runs one job at a time; default: one job"),
        ("--model", "[NAME=]MODEL", "a model that jobs may use; default: the models of the shipped recipes"),
        ("--reward", "[NAME=]FILE:FUNCTION", "a Python reward that jobs may use; default: none"),
        ("--runs", "DIR", "a folder of runs to show on the page; default: runs"),
    ):
        parser.add_argument(name, nargs="+", action="extend", default=[], metavar=metavar, help=meaning)


def run(arguments: Namespace) -> Iterable[str]:
    """Yields the service's addresses and token, and then serves until it gets a signal."""
    from llm_rl.service.host import Host
    from llm_rl.service.serving import serve

    host = Host.of(
        arguments.dir, arguments.model, arguments.reward, arguments.devices, arguments.launch, arguments.runs
    )
    return serve(host, arguments.host, arguments.port)
