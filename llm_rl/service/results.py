"""Reads a job's checkpoints and results from its folder."""

from collections.abc import Iterator
from pathlib import Path

from llm_rl.records import Row
from llm_rl.runs.folder import RunFolder
from llm_rl.service.endings import check_reached_end
from llm_rl.service.evaluation_results import REPORT, evaluation_fields
from llm_rl.service.followed_run import SCORE_KEYS
from llm_rl.service.host import Host
from llm_rl.service.store import Record, new_id, new_object
from llm_rl.service.watching import view_of


def model_name(job: Record, step: int | None = None) -> str:
    """Returns the API's name for the job's fine-tuned model, or for its checkpoint at `step`."""
    name = f"ft:{job.private['base']}:{job.private['suffix']}:{job.id}"
    return name if step is None else f"{name}:ckpt-step-{step}"


def run_of(job: Record, host: Host) -> RunFolder:
    """Returns the folder of the job's training run."""
    return RunFolder(host.job_folder(job.id) / "run")


def checkpoints_of(job: Record, host: Host) -> Iterator[Row]:
    """Yields the job's checkpoints as the API shows them, newest first."""
    run = run_of(job, host)
    for step, (metrics, evaluation) in view_of(run.path).figures_at(reversed(run.checkpoint_steps())).items():
        try:
            saved_at = (run.checkpoint_path(step) / "tokenizer_config.json").stat().st_mtime
        except FileNotFoundError:  # the run has just deleted it
            continue
        yield {
            "id": checkpoint_id(job, step),
            "object": "fine_tuning.job.checkpoint",
            "created_at": int(saved_at),
            "fine_tuned_model_checkpoint": model_name(job, step),
            "fine_tuning_job_id": job.id,
            "step_number": step,
            "metrics": {
                "step": step,
                "train_reward_mean": metrics.get("reward"),
                "valid_reward_mean": evaluation.get("reward"),
                **{f"valid_{key}": evaluation.get(key) for key in SCORE_KEYS},
            },
        }


def checkpoint_id(job: Record, step: int | str) -> str:
    return f"ftckpt-{job.id.partition('-')[2]}-{step}"


def results_of(job: Record, host: Host) -> tuple[Row, list[Record]]:
    """Returns the fields to add to a job whose commands all succeeded, and the records of its result files."""
    folder = host.job_folder(job.id)
    if job.shown["object"] == "evaluation.job":
        return evaluation_fields(job, host), [_file(folder / REPORT, host)]
    check_reached_end(run := run_of(job, host))  # a job that an earlier release started has not checked this itself
    tokens = sum(row["completion_tokens"] for row in run.read("metrics"))
    return {"fine_tuned_model": model_name(job), "trained_tokens": tokens}, [_file(folder / "model.tar", host)]


def _file(path: Path, host: Host) -> Record:
    return file_record(new_id("file"), path, path.name, "fine-tune-results", host)


def file_record(id: str, path: Path, filename: str, purpose: str, host: Host) -> Record:
    """Returns the database record for a file in the service's folder."""
    fields = {"bytes": path.stat().st_size, "filename": filename, "purpose": purpose, "status": "processed"}
    shown = new_object("file", id, **fields, expires_at=None, status_details=None)
    return Record(shown, {"path": str(path.relative_to(host.folder))})
