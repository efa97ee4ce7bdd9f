"""What a job's folder says of it: its progress, its checkpoints and its results."""

import json
import re
from pathlib import Path
from typing import Any

from llm_rl.records import Row
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.following import FollowedLog
from llm_rl.service.host import Host
from llm_rl.service.store import Record, Store, new_id, new_object

_EVENT_KEYS = ("step", "reward", "kl", "entropy", "mean_length", "flat_groups", "pass@1", "interval", "step_seconds")


def model_name(job: Record, step: int | None = None) -> str:
    name = f"ft:{job.private['base']}:{job.private['suffix']}:{job.id}"
    return name if step is None else f"{name}:ckpt-step-{step}"


def run_of(job: Record, host: Host) -> RunFolder:
    return RunFolder(host.job_folder(job.id) / "run")


def report_progress(job: Record, logs: dict[str, FollowedLog], store: Store) -> None:
    """An event's id follows from its step, so a step that is read or run again is reported once."""
    rows = [(row["step"], name == "eval", row) for name, log in logs.items() for row in log.read_on()[1]]
    if not rows:
        return
    with store.transaction():
        for step, is_evaluation, row in sorted(rows, key=lambda entry: entry[:2]):
            name, label = ("pass@1", "held-out pass@1") if is_evaluation else ("reward", "reward")
            message = f"Step {step}: {label} {'unknown' if row[name] is None else format(row[name], '.3f')}"
            event_id = f"ftevent-{job.id.partition('-')[2]}-{'eval' if is_evaluation else 'step'}-{step}"
            store.add_event(job.id, message, data={key: row[key] for key in _EVENT_KEYS if key in row}, id=event_id)


def checkpoints_of(job: Record, host: Host) -> list[Row]:
    """Newest first."""
    run = run_of(job, host)
    steps = run.checkpoint_steps()
    rewards, scores = ({row["step"]: row for row in run.read(name)} for name in ("metrics", "eval"))
    return [
        {
            "id": f"ftckpt-{job.id.partition('-')[2]}-{step}",
            "object": "fine_tuning.job.checkpoint",
            "created_at": int((run.checkpoint_path(step) / "tokenizer_config.json").stat().st_mtime),
            "fine_tuned_model_checkpoint": model_name(job, step),
            "fine_tuning_job_id": job.id,
            "step_number": step,
            "metrics": {
                "step": step,
                "train_reward_mean": rewards.get(step, {}).get("reward"),
                "valid_reward_mean": scores.get(step, {}).get("reward"),
                "valid_pass@1": scores.get(step, {}).get("pass@1"),
            },
        }
        for step in reversed(steps)
    ]


def results_of(job: Record, host: Host) -> tuple[Row, list[Record]]:
    """Of a job whose commands all succeeded: its new fields, and its files."""
    folder = host.job_folder(job.id)
    if job.shown["object"] == "fine_tuning.job":
        tokens = sum(row["completion_tokens"] for row in run_of(job, host).read("metrics"))
        return {"fine_tuned_model": model_name(job), "trained_tokens": tokens}, [_file(folder / "model.tar", host)]
    report = json.loads((folder / "evaluation.json").read_bytes())
    names = job.private["names"] | {place: name for name, place in host.models.items()}
    # The longest first, since a checkpoint's path starts with its run's.
    places = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def named(value: Any) -> Any:
        return places.sub(lambda match: names[match[0]], value) if isinstance(value, str) else value

    def shown(row: Row) -> Row:
        return {key: named(value) for key, value in row.items() if key not in ("replies", "settings", "run")}

    fields = {key: list(map(shown, report[key])) for key in ("results", "comparisons")}
    return fields | {"notes": list(map(named, report["notes"]))}, [_file(folder / "evaluation.json", host)]


def _file(path: Path, host: Host) -> Record:
    return file_record(new_id("file"), path, path.name, "fine-tune-results", host)


def file_record(id: str, path: Path, filename: str, purpose: str, host: Host) -> Record:
    fields = {"bytes": path.stat().st_size, "filename": filename, "purpose": purpose, "status": "processed"}
    shown = new_object("file", id, **fields, expires_at=None, status_details=None)
    return Record(shown, {"path": str(path.relative_to(host.folder))})
