"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError


def whole_number(text: str) -> int:
    """An argparse type for 0, 1, 2 and so on."""
    if not text.isdecimal():
        raise ArgumentTypeError("must be a whole number")
    return int(text)


def add_recipe(parser: ArgumentParser) -> None:
    """Adds the positional arguments `recipe` and `overrides`."""
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe such as quickstart")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="a setting to override; the value is YAML"
    )


def add_address(parser: ArgumentParser, default_port: int) -> None:
    """Adds `--host` and `--port`, for a command that starts a server."""
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on; default: %(default)s")
    parser.add_argument("--port", type=whole_number, default=default_port, help="default: %(default)s")
