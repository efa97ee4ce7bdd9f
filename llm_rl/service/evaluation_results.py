"""Turns the report that `llm-rl eval` wrote into an evaluation job's fields."""

import json
import re
import sqlite3
from contextlib import suppress
from typing import Any

from llm_rl.errors import TrainingError
from llm_rl.evaluation.comparisons import compare
from llm_rl.evaluation.scores import Scores
from llm_rl.records import Row
from llm_rl.rewards.recorded_roles import main_reward_among
from llm_rl.service.endings import EARLY_EXIT
from llm_rl.service.followed_run import SCORE_KEYS, UNREADABLE
from llm_rl.service.host import Host
from llm_rl.service.store import Record, Store

REPORT = "evaluation.json"

_RESCORED = "An earlier release ran this. Its replies were scored again; the result file keeps the first scores."
_NOT_RESCORED = "An earlier release ran this, and its replies are gone. Its pass@1 holds only for a 0-or-1 reward."


def evaluation_fields(job: Record, host: Host) -> Row:
    """Returns `results`, `comparisons` and `notes`, with the service's paths replaced by the names in the request."""
    if not (path := host.job_folder(job.id) / REPORT).exists():
        raise TrainingError(f"The evaluation stopped before it had finished. {EARLY_EXIT}")
    report = json.loads(path.read_bytes())
    if _lacks_scores(report):
        report = _rescored(report)
    names = job.private["names"] | {"../../files/": ""} | {place: name for name, place in host.models.items()}
    # Match the longest path first, because a checkpoint's path starts with its run's path.
    places = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def named(value: Any) -> Any:
        return places.sub(lambda match: names[match[0]], value) if isinstance(value, str) else value

    def shown(row: Row) -> Row:
        return {key: named(value) for key, value in _without_details(row).items()}

    fields = {key: list(map(shown, report[key])) for key in ("results", "comparisons")}
    return fields | {"notes": list(map(named, report["notes"]))}


def rescore_earlier_evaluations(host: Host, store: Store) -> None:
    """Scores the first release's evaluations again. It stored only a pass rate, by another rule, and its verdicts."""
    for job in store.all("evaluation.job"):
        if not _lacks_scores(job.shown):
            continue
        try:
            report = json.loads((host.job_folder(job.id) / REPORT).read_bytes())
            # The stored rows have the names that the user gave, even of models that are no longer on offer.
            rows = zip(report["results"], job.shown["results"], strict=True)
            report = _rescored(job.shown | {"results": [full | stored for full, stored in rows]})
            job.shown |= report | {"results": list(map(_without_details, report["results"]))}
        except UNREADABLE:
            job.shown["results"] = [dict.fromkeys(SCORE_KEYS) | row for row in job.shown["results"]]
            job.shown["notes"].append(_NOT_RESCORED)
        with suppress(sqlite3.OperationalError):  # on a full disk, the service must still start
            store.save(job)


def _without_details(row: Row) -> Row:
    return {key: value for key, value in row.items() if key not in ("replies", "settings", "run")}


def _lacks_scores(report: Row) -> bool:
    return any("score" not in row for row in report["results"] or ())


def _rescored(report: Row) -> Row:
    results: list[Row] = []
    comparisons: list[Row] = []
    by_data: dict[str, dict[str, Scores]] = {}
    for row in report["results"]:
        main_reward = main_reward_among(row["replies"][0]["rewards"], row["settings"]["rewards"])
        scores = Scores.of(row["replies"], main_reward, problem_key="source")
        by_data.setdefault(row["data"], {})[row["target"]] = scores
        results.append(row | scores.summary() | {"held_out": None})  # overlap with training was not checked
    notes = [note for note in report["notes"] if not note.startswith(tuple(f"{data}: " for data in by_data))]
    for data, by_target in by_data.items():
        rows, notes_on_data = compare(by_target)
        comparisons += [{"data": data} | row for row in rows]
        notes += [f"{data}: {note}" for note in notes_on_data]
    return {"results": results, "comparisons": comparisons, "notes": [*notes, _RESCORED]}
