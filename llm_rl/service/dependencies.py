"""Works out which jobs need which checkpoints, from the model names in their requests, which every release stores."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from llm_rl.config.recipe_files import load_recipe
from llm_rl.runs.retention import may_be_deleted
from llm_rl.service.host import Host
from llm_rl.service.refusals import Refusal
from llm_rl.service.results import run_of
from llm_rl.service.store import Record, Store

_FINE_TUNED = re.compile(r"ft:.*:(ftjob-\w+)(?::ckpt-step-(\d{1,12}))?", re.ASCII)


def checkpoint_named(name: str) -> tuple[str, int | None] | None:
    """Returns the job id and step in a fine-tuned model's name, or None for another name. No step means the last."""
    match = _FINE_TUNED.fullmatch(name)
    return (match[1], int(match[2]) if match[2] else None) if match else None


def job_named(name: str) -> str | None:
    """Returns the id of the job that a model name or evaluation target refers to, or None."""
    named = checkpoint_named(name)
    return named[0] if named else name if name.startswith("ftjob-") else None


def may_still_be_deleted(job: Record, step: int, host: Host) -> bool:
    """Returns whether the job could delete its checkpoint at `step` if it trained further."""
    keep_weights = load_recipe(host.job_folder(job.id) / "recipe.yaml").run.keep_weights
    path = run_of(job, host).checkpoint_path(step)
    return may_be_deleted(path, keep_weights) or not path.exists()  # the job may have just deleted it


def must_take_turns(first: Record, second: Record) -> bool:
    """Returns whether one job evaluates all checkpoints of the other, which may delete some while it trains."""
    return any(one.id in other.private.get("takes_turns_with", ()) for one, other in [(first, second), (second, first)])


def dependants_of(job: Record, host: Host, store: Store) -> list[str]:
    """Returns what needs the job's checkpoints, directly or indirectly: job ids, and models on offer in its folder."""
    jobs = _all_jobs(store)
    found = [each.id for each in jobs.values() if job.id in _ancestors(each, jobs) and _needs_its_sources(each, host)]
    offers = (name for name, place in host.models.items() if Path(place).is_relative_to(host.job_folder(job.id)))
    return found + [f"the model {name}, which is on offer" for name in offers]


def check_may_resume(job: Record, host: Host, store: Store) -> None:
    """Raises Refusal if a failed job's checkpoints are gone, or if resuming could delete one that another job needs."""
    if job.shown["status"] != "failed":
        return
    if job.private.get("checkpoints_deleted"):
        raise Refusal(409, "The job's checkpoints were deleted, so it cannot go on. Start a new one.", code="deleted")
    jobs = _all_jobs(store)
    dependants = dependants_of(job, host, store)

    def is_at_risk(other: Record) -> bool:
        named = filter(None, map(checkpoint_named, _sources(other)))
        return any(source == job.id and step and may_still_be_deleted(job, step, host) for source, step in named)

    if at_risk := [name for name in dependants if name in jobs and is_at_risk(jobs[name])]:
        message = (
            f"If it went on, this job could delete a checkpoint that these need: {', '.join(at_risk)}. "
            "Delete them first, or start a new job from one of its checkpoints."
        )
        raise Refusal(409, message, code="job_in_use")


def _all_jobs(store: Store) -> dict[str, Record]:
    return {job.id: job for job in (*store.all("fine_tuning.job"), *store.all("evaluation.job"))}


def _sources(job: Record) -> list[str]:
    return job.shown["targets"] if job.shown["object"] == "evaluation.job" else [job.shown["model"]]


def _ancestors(job: Record, jobs: Mapping[str, Record]) -> Iterator[str]:
    """Yields the ids of all jobs that this one builds on. An adapter needs its base weights, however far back."""
    pending = [job]
    for each in pending:
        for job_id in filter(None, map(job_named, _sources(each))):
            yield job_id
            pending += [jobs[job_id]] if job_id in jobs else []


def _needs_its_sources(job: Record, host: Host) -> bool:
    """Returns whether the job still needs the models that it started from.

    A job needs its starting model as the KL reference, and later as its checkpoints' base model and baseline.
    """
    if job.is_active or job.shown["object"] == "evaluation.job":
        return job.is_active
    may_resume = job.shown["status"] == "failed" and not job.private.get("checkpoints_deleted")
    return may_resume or bool(run_of(job, host).checkpoint_steps())
