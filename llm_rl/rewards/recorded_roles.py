"""Finding the main reward of a stored run, which records only its rewards' names and settings."""

import re
from collections.abc import Iterable, Mapping

from llm_rl.config.schema import StringCheckConfig
from llm_rl.records import Row
from llm_rl.rewards.roles import Role, main_reward
from reward_models import StringCheck


def main_reward_among(names: Iterable[str], settings: Mapping[str, Row]) -> str:
    """Takes the rewards' names, and their settings by name. Returns the main one's name, or `WEIGHTED_SUM`."""
    return main_reward([_role(name, settings.get(name, {})) for name in names])


def _role(name: str, settings: Row) -> Role:
    kind = re.sub(r"_\d+$", "", name)  # a built-in reward is named by its type, and a second one is numbered
    checks_gold = kind == "math"
    if kind == "string_check":
        check = StringCheckConfig(**{key: value for key, value in settings.items() if key != "sources"})
        checks_gold = StringCheck(check.input, check.reference, check.operation).reads_columns
    return Role(name, settings.get("weight", 1), settings.get("main", False), checks_gold, kind in ("format", "length"))
