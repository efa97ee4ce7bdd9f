"""A run's history: which settings held from which step, and what changed at each resume."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from llm_rl.records import Row

# These settings hold paths and addresses, which may change freely. What they point to is recorded separately.
_PLACES = ("model.name", "data.train", "data.eval", "rewards", "run.dir", "sampling.servers")
_LEAVE_THE_WEIGHTS_ALONE = (
    "run.", "memory.", "evaluation.", "the held-out data", "data.passes", "sampling.backend", "sampling.memory_share",
    "sampling.max_gap", "sampling.tensor_parallel", "sampling.transfer",
)  # fmt: skip
_DIGESTS = ("the held-out data", "the code of ")


@dataclass(frozen=True)
class Change:
    """One setting, by dotted key, that differs between two periods."""

    setting: str
    before: Any
    after: Any

    @property
    def affects_training(self) -> bool:
        """Whether it can change the trained weights."""
        return not self.setting.startswith(_LEAVE_THE_WEIGHTS_ALONE)

    def __str__(self) -> str:
        if self.setting.startswith(_DIGESTS):
            return f"{self.setting.partition(' (')[0]} changed"
        return f"{self.setting} changed from {json.dumps(self.before)} to {json.dumps(self.after)}"


@dataclass(frozen=True)
class Period:
    """A stretch of a run with one set of settings. It lasts until the next period."""

    first_step: int
    last_step: int | None
    """The step at which the run was planned to end, when this period began."""
    recipe: Row
    rewards: dict[str, Row]
    """Each reward's settings by name, including rewards passed from Python."""
    digests: dict[str, str]
    """The digests of the held-out data and of the code of the user's rewards."""

    def settings(self) -> Row:
        """Returns all its settings and digests, by dotted key."""
        return dict(_flatten("", self.recipe)) | {"rewards": self.rewards} | self.digests

    def reward_settings(self) -> Row:
        """Returns only those that concern the rewards."""
        return {key: value for key, value in self.settings().items() if key.startswith(("rewards", "the code of "))}

    def changes_since(self, earlier: "Period") -> list[Change]:
        """Returns the settings in which this period differs from the `earlier` one."""
        return differences(earlier.settings(), self.settings())


def code_key(reward: str) -> str:
    """Returns the key of a reward's code digest. It includes Python's version, since each compiles differently."""
    return f"the code of {reward} ({sys.implementation.cache_tag})"


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    """Returns the values that differ. A key that only one side has is from another release, and is ignored."""
    return [Change(key, before[key], value) for key, value in after.items() if before.get(key, value) != value]


def until(history: Sequence[Period], step: int) -> list[Period]:
    """Returns the periods that had begun by `step`."""
    return [period for period in history if period.first_step <= step]


def extended(history: Sequence[Period], period: Period) -> list[Period]:
    """Returns the history with `period` added. If no setting changed, it replaces the last one, to update its paths."""
    kept = until(history, period.first_step - 1)
    if kept and not period.changes_since(kept[-1]):
        return [*kept[:-1], replace(period, first_step=kept[-1].first_step)]
    return [*kept, period]


def describe_changes(history: Sequence[Period]) -> list[str]:
    """Returns a line for each change, such as "From step 11: optimizer.lr changed from 0.001 to 0.0001"."""
    return [
        f"From step {later.first_step}: {change}"
        for earlier, later in pairwise(history)
        for change in later.changes_since(earlier)
    ]


def _flatten(prefix: str, tree: Row) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if (key := prefix + name) not in _PLACES:
            yield from _flatten(f"{key}.", value) if isinstance(value, dict) else [(key, value)]
