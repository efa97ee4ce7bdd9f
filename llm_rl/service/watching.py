"""Runs as the page shows them. However many clients ask, each line of a log is read once."""

import hashlib
import json
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from llm_rl.records import Row
from llm_rl.runs.diagnosis import diagnose
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.following import FollowedLog

Outcome = Literal["any", "mixed", "right", "wrong", "truncated", "error"]

CURVES = (
    "step", "reward", "kl", "entropy", "mean_length", "flat_groups", "truncated", "sampler_gap", "sync_seconds",
    "sample_seconds", "update_seconds",
)  # fmt: skip
MAX_POINTS = 400
MAX_DEPTH, MAX_FOLDERS = 4, 20_000

_SCAN_SECONDS = 2


class RunView:
    def __init__(self, path: Path) -> None:
        self._lock, self._folder = threading.Lock(), RunFolder(path)
        self._logs = {name: FollowedLog(path / f"{name}.jsonl") for name in ("metrics", "eval")}
        self._metrics: list[Row] = []
        self._table = np.empty((0, len(CURVES)))
        self._evaluations: list[Row] = []
        self._summary = b""

    def summary(self) -> bytes:
        """JSON."""
        with self._lock:
            (void, rows), (evaluations_void, evaluations) = (log.read_on() for log in self._logs.values())
            if void:
                self._metrics, self._table = [], self._table[:0]
            if evaluations_void:
                self._evaluations = []
            if rows:
                self._metrics += [{key: row.get(key) for key in (*CURVES, "reward_errors")} for row in rows]
                added = np.array([[row.get(key) for key in CURVES] for row in rows], dtype=float)
                self._table = np.concatenate([self._table, added])
            self._evaluations += [{key: row.get(key) for key in ("step", "pass@1", "interval")} for row in evaluations]
            if void or evaluations_void or rows or evaluations or not self._summary:
                self._summary = json.dumps(self._summarise()).encode()
            return self._summary

    def _summarise(self) -> Row:
        stride = math.ceil(len(self._evaluations) / MAX_POINTS) or 1
        return {
            "step": self._metrics[-1]["step"] if self._metrics else 0,
            "last_step": self._folder.last_step(),
            "latest": self._metrics[-1] if self._metrics else {},
            **self._curves(),
            "evaluations": self._evaluations[:-1:stride] + self._evaluations[-1:],
            "evaluated_steps": [row["step"] for row in self._evaluations],
            "findings": list(diagnose(self._metrics)),
        }

    def _curves(self) -> Row:
        """In a long run, each point is the mean of several steps."""
        width = math.ceil(len(self._table) / MAX_POINTS) or 1
        padded = np.pad(self._table, ((0, -len(self._table) % width), (0, 0)), constant_values=np.nan)
        means = np.ma.masked_invalid(padded).reshape(-1, width, len(CURVES)).mean(1).round(6).T.tolist()
        return {"steps_a_point": width, "curves": dict(zip(CURVES, means, strict=True))}


@lru_cache(maxsize=64)
def view_of(path: Path) -> RunView:
    return RunView(path)


def groups_of(path: Path, outcome: Outcome) -> list[Row]:
    """Of one file of rollouts."""
    return [group for group in _groups(path, path.stat().st_mtime_ns) if outcome in group["outcomes"]]


@lru_cache(maxsize=4)
def _groups(path: Path, _: int) -> list[Row]:
    groups = []
    for number, members in groupby(FollowedLog(path, "group").read_on()[1], key=lambda row: row["group"]):
        replies = list(members)
        rewards = {reply["reward"] for reply in replies} - {None}
        # A reply counts as right if its reward is nearer 1 than 0, so that a small penalty does not matter.
        outcomes = {
            "any": True,
            "mixed": len(rewards) > 1,
            "right": bool(rewards) and min(rewards) > 0.5,
            "wrong": bool(rewards) and max(rewards) <= 0.5,
            "truncated": any(reply["truncated"] for reply in replies),
            "error": any("error" in reply for reply in replies),
        }
        shared = {key: replies[0][key] for key in ("prompt", "answer", "source")}
        own = [{key: value for key, value in reply.items() if key not in shared} for reply in replies]
        groups.append({"group": number, **shared, "outcomes": [k for k, v in outcomes.items() if v], "replies": own})
    return groups


class RunFinder:
    """Runs made from the command line. They are known by a digest, so no request ever holds a path."""

    def __init__(self, roots: list[Path]) -> None:
        self._roots, self._lock, self._scanned_at = roots, threading.Lock(), -math.inf
        self._runs: dict[str, tuple[str, Path]] = {}

    def runs(self) -> dict[str, tuple[str, Path]]:
        """Each one's name and folder, by id."""
        with self._lock:
            if time.monotonic() - self._scanned_at > _SCAN_SECONDS:
                found = ((str(path.relative_to(root.parent)), path) for root in self._roots for path in _walk(root))
                self._runs = {f"run-{hashlib.sha256(bytes(run[1])).hexdigest()[:16]}": run for run in found}
                self._scanned_at = time.monotonic()
            return self._runs


def _walk(root: Path) -> Iterator[Path]:
    pending = [(root, 0)]
    for path, depth in pending:
        with suppress(OSError):
            if RunFolder(path).holds_a_run():
                yield path
            elif depth < MAX_DEPTH and len(pending) < MAX_FOLDERS:
                pending += [(Path(e), depth + 1) for e in os.scandir(path) if e.is_dir() and e.name[0] != "."]
