"""Which jobs need which checkpoints. It all follows from the names in their requests, which every release stores."""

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
    """The job's id and the step in a fine-tuned model's name. Without a step, it is the job's last."""
    match = _FINE_TUNED.fullmatch(name)
    return (match[1], int(match[2]) if match[2] else None) if match else None


def job_named(name: str) -> str | None:
    """The id of the job that a model or a target comes from."""
    named = checkpoint_named(name)
    return named[0] if named else name if name.startswith("ftjob-") else None


def may_still_be_deleted(job: Record, step: int, host: Host) -> bool:
    """By its own job, if that trains on."""
    keep_weights = load_recipe(host.job_folder(job.id) / "recipe.yaml").run.keep_weights
    path = run_of(job, host).checkpoint_path(step)
    return may_be_deleted(path, keep_weights) or not path.exists()  # it may just have gone


def must_take_turns(first: Record, second: Record) -> bool:
    """An evaluation of all of a job's checkpoints cannot run beside that job, if the job may delete some."""
    return any(one.id in other.private.get("takes_turns_with", ()) for one, other in [(first, second), (second, first)])


def dependants_of(job: Record, host: Host, store: Store) -> list[str]:
    """The ids of the jobs that need its checkpoints, directly or through others, and the offers that lie among them."""
    jobs = _all_jobs(store)
    found = [each.id for each in jobs.values() if job.id in _ancestors(each, jobs) and _needs_its_sources(each, host)]
    offers = (name for name, place in host.models.items() if Path(place).is_relative_to(host.job_folder(job.id)))
    return found + [f"the model {name}, which is on offer" for name in offers]


def check_may_resume(job: Record, host: Host, store: Store) -> None:
    """Others may have come to depend on a job since it failed, or its checkpoints may be gone."""
    if job.shown["status"] != "failed":
        return
    if job.private.get("checkpoints_deleted"):
        raise Refusal(409, "The job's checkpoints were deleted, so it cannot go on. Start a new one.", code="deleted")
    jobs, dependants = _all_jobs(store), dependants_of(job, host, store)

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
    """An adapter needs the full weights under it, however many jobs back those were trained."""
    pending = [job]
    for each in pending:
        for job_id in filter(None, map(job_named, _sources(each))):
            yield job_id
            pending += [jobs[job_id]] if job_id in jobs else []


def _needs_its_sources(job: Record, host: Host) -> bool:
    """A job's start is its reference while it trains, and then its checkpoints' base and their baseline."""
    if job.is_active or job.shown["object"] == "evaluation.job":
        return job.is_active
    may_resume = job.shown["status"] == "failed" and not job.private.get("checkpoints_deleted")
    return may_resume or bool(run_of(job, host).checkpoint_steps())
