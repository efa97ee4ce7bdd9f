"""Prepares one file of rollouts for the page: in groups, with each reply marked as passed or failed."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from llm_rl.evaluation.scores import Scores
from llm_rl.records import Row
from llm_rl.rewards.recorded_roles import main_reward_among
from llm_rl.runs.following import FollowedLog

Outcome = Literal["any", "mixed", "right", "wrong", "truncated", "error"]

_SHARED_KEYS = ("prompt", "answer", "source")


@dataclass(frozen=True)
class Grading:
    """How a run graded one step's replies."""

    reward_settings: dict[str, Row]
    main_reward: str | None = None
    """The main reward's name, if the run has recorded it."""
    is_graded: bool = False
    """Whether other steps show that the main reward is graded. In one step, it may happen to give only 0 and 1."""


def groups_of(path: Path, grading: Grading, outcome: Outcome) -> Row:
    """Returns the file's groups that have this outcome as `data`, with `main_reward` and `is_pass_or_fail`."""
    replies = _replies(path, path.stat().st_mtime_ns)
    names = replies[0]["rewards"] if replies else ()
    scores = Scores.of(replies, grading.main_reward or main_reward_among(names, grading.reward_settings))
    is_pass_or_fail = scores.is_pass_or_fail and not grading.is_graded
    groups = (_group(members, scores if is_pass_or_fail else None) for members in scores.problems.values())
    data = [group for group in groups if outcome in group["outcomes"]]
    return {"data": data, "main_reward": scores.main_reward, "is_pass_or_fail": is_pass_or_fail}


@lru_cache(maxsize=4)
def _replies(path: Path, _modified_at: int) -> list[Row]:
    """Returns the rows without their token ids. The time of modification is only a key for the cache."""
    rows = FollowedLog(path, "group").read_on()[1]
    return [{key: value for key, value in row.items() if key != "token_ids"} for row in rows]


def _group(rows: list[Row], judge: Scores | None) -> Row:
    """Returns one group. `passed` is a separate list, because a reward may give a reply a field of that name."""

    def has_passed(row: Row) -> bool | None:
        may_lack_score = row["reward"] is None or None in row["rewards"].values()
        if not judge or (may_lack_score and not Scores.of([row], judge.main_reward).values):
            return None
        return judge.passes(row)

    passed = list(map(has_passed, rows))
    outcomes = {
        "any": True,
        "mixed": len({row["reward"] for row in rows} - {None}) > 1,
        "right": all(passed),
        "wrong": set(passed) - {None} == {False},
        "truncated": any(row["truncated"] for row in rows),
        "error": any("error" in row for row in rows),
    }
    return {key: rows[0][key] for key in ("group", *_SHARED_KEYS)} | {
        "outcomes": [name for name, holds in outcomes.items() if holds],
        "passed": passed,
        "replies": [{key: value for key, value in row.items() if key not in _SHARED_KEYS} for row in rows],
    }
