"""The one definition of a score. It is computed from rows of the rollout log, so every report agrees with that log."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llm_rl.evaluation.majority import majority_vote
from llm_rl.evaluation.statistics import mean_interval, pass_at_k, rate_interval
from llm_rl.records import WEIGHTED_SUM, Row

PASS_RATE, MEAN_REWARD = "pass@1", "mean reward"


@dataclass(frozen=True)
class Scores:
    """An evaluation's replies, grouped by problem and scored by the main reward.

    Scores.of(replies, "math").summary()  # {"score": 0.4, "interval": [0.34, 0.46], "metric": "pass@1", ...}
    """

    problems: dict[object, list[Row]]
    """Each problem's replies, as rows of the rollout log."""
    main_reward: str
    """The main reward's name. If a mixture's problems have different ones, it names them all: "math or tests"."""
    conditions: Row = field(default_factory=dict)
    """Other settings that an evaluation must share to be compared with this one. Messages show the keys."""

    @classmethod
    def of(cls, replies: Sequence[Row], main_reward: str, problem_key: str = "group", **conditions: Any) -> "Scores":
        """Groups replies by `problem_key`. `main_reward` is for rows from earlier releases, which do not name one."""
        problems: dict[object, list[Row]] = {}
        for reply in replies:
            problems.setdefault(reply[problem_key], []).append(reply)
        names = {reply.get("main_reward", main_reward) for reply in replies}
        return cls(problems, " or ".join(sorted(names)) or main_reward, conditions)

    @cached_property
    def values(self) -> list[float]:
        """The main reward of each reply that has one."""
        return [value for reply in self._replies if (value := self._value(reply)) is not None]

    @cached_property
    def is_pass_or_fail(self) -> bool:
        """Whether every value is 0 or 1, so that their mean is a pass rate.

        A weighted sum must also agree with each of its parts. Otherwise a reply with full marks for format, and 0 or
        no score for its answer, would add up to 1 and pass.
        """
        values = set(self.values)
        summed = (reply for reply in self._replies if self._main_reward_of(reply) == WEIGHTED_SUM)
        scored = [reply for reply in summed if self._value(reply) is not None]
        parts = [{name: part for name, part in reply["rewards"].items() if part is not None} for reply in scored]
        agree = all({*own.values()} == {reply["reward"]} for own, reply in zip(parts, scored, strict=True))
        every_reward_scored = not scored or {name for own in parts for name in own} == scored[0]["rewards"].keys()
        return values <= {0, 1} and agree and every_reward_scored

    @cached_property
    def lengths(self) -> tuple[float, int]:
        """The length at which replies were cut off (infinity if none was), and the length of the longest reply."""
        cut_at = min((reply["tokens"] for reply in self._replies if reply.get("truncated")), default=math.inf)
        return cut_at, max(reply.get("tokens", 0) for reply in self._replies)

    @cached_property
    def had_outage(self) -> bool:
        """Whether some replies have no score because the reward was down, or it scored none at all."""
        unscored = (reply for reply in self._replies if self._value(reply) is None)
        return not self.values or any(reply.get("error_cause") == "outage" for reply in unscored)

    @property
    def pass_rate(self) -> float | None:
        """The mean over problems of the share of replies that pass, or None if the main reward is not pass-or-fail."""
        return statistics.fmean(self.means.values()) if self.is_pass_or_fail else None

    @cached_property
    def floor(self) -> float:
        """What a reply without a score counts as: 0, or the lowest score if that is lower."""
        return min([0.0, *self.values])

    @cached_property
    def means(self) -> dict[object, float]:
        """Each problem's mean over its replies."""
        return self._means(self.floor)

    def means_with(self, floor: float) -> dict[object, float]:
        """Returns each problem's mean, counting a reply without a score as `floor`."""
        return self.means if floor == self.floor or len(self.values) == len(self._replies) else self._means(floor)

    def _means(self, floor: float) -> dict[object, float]:
        return {
            problem: statistics.fmean([floor if (value := self._value(reply)) is None else value for reply in replies])
            for problem, replies in self.problems.items()
        }

    def passes(self, reply: Row) -> bool:
        """Returns whether the reply's main reward is 1."""
        return self._value(reply) == 1

    def summary(self) -> Row:
        """Returns the score, its interval and the counts behind it. docs/evaluation.md lists the keys."""
        means = list(self.means.values())
        is_rate = self.is_pass_or_fail
        without_score = [reply for reply in self._replies if self._value(reply) is None]
        failed = sum("error" in reply for reply in without_score)
        return {
            "score": statistics.fmean(means),
            "interval": list(rate_interval(means) if is_rate else mean_interval(means)),
            "metric": PASS_RATE if is_rate else MEAN_REWARD,
            **self._pass_rates(is_rate),
            "problems": len(means),
            "failed": failed,
            "unscored": len(without_score) - failed,
            "main_reward": self.main_reward,
        }

    def _pass_rates(self, is_rate: bool) -> Row:
        """Returns `majority`, and pass@k for each power of two and for the number of samples."""
        samples = len(next(iter(self.problems.values())))
        sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        if not is_rate:
            return dict.fromkeys([*(f"pass@{k}" for k in sizes), "majority"])
        counts = [(len(replies), sum(map(self.passes, replies))) for replies in self.problems.values()]
        rates = {f"pass@{k}": statistics.fmean(pass_at_k(*count, k) for count in counts) for k in sizes[1:]}
        ballots = ([(_answer(reply), self.passes(reply)) for reply in replies] for replies in self.problems.values())
        majority = statistics.fmean(map(majority_vote, ballots))
        return {"pass@1": self.pass_rate, **rates, "majority": majority}

    @cached_property
    def _replies(self) -> list[Row]:
        return [reply for replies in self.problems.values() for reply in replies]

    def _value(self, reply: Row) -> float | None:
        if (name := self._main_reward_of(reply)) == WEIGHTED_SUM:
            return None if "error" in reply else reply["reward"]
        return reply["rewards"][name]

    def _main_reward_of(self, reply: Row) -> str:
        return reply.get("main_reward", self.main_reward)


def _answer(reply: Row) -> str | None:
    """Returns the answer that a reward extracted, or the whole reply if no reward extracts answers."""
    answer = reply.get("extracted", reply["completion"].strip())
    return None if answer is None else str(answer)
