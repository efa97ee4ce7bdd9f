"""Deletes a job or its checkpoints. Callers must hold the queue's `dependency_lock`.

Files are removed before the database is written, because the disk may be full. If a deletion is interrupted, repeating
the request finishes it.
"""

import shutil
import time
from pathlib import Path

from llm_rl.records import Row
from llm_rl.service.dependencies import dependants_of
from llm_rl.service.host import Host
from llm_rl.service.refusals import Refusal
from llm_rl.service.results import run_of
from llm_rl.service.store import UNFINISHED, Record, Store

_SECONDS_TO_DIE = 10


def delete_job(job: Record, host: Host, store: Store) -> Row:
    """Deletes the job with its folder, result files and events. Returns the API's response."""
    job = _remove_checkpoints(job, host, store)
    _remove(host.job_folder(job.id))
    with store.transaction():
        for record_id in (job.id, *job.shown["result_files"]):
            store.delete(record_id)
        store.delete_events(job.id)
    return {"id": job.id, "object": job.shown["object"], "deleted": True}


def delete_checkpoints(job: Record, host: Host, store: Store) -> Row:
    """Deletes only the job's checkpoints. Returns the API's response."""
    job = _remove_checkpoints(job, host, store)
    job.private["checkpoints_deleted"] = True
    store.save(job)
    return {"id": job.id, "object": "fine_tuning.job.checkpoints", "deleted": True}


def _remove_checkpoints(job: Record, host: Host, store: Store) -> Record:
    """Returns the job's current record. Raises Refusal if the job is unfinished or another needs its checkpoints."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while job.is_active:
        if job.shown["status"] in UNFINISHED:
            raise Refusal(409, f"The job is {job.shown['status']}. Cancel it first.", code="invalid_status")
        if time.monotonic() > deadline:
            raise Refusal(409, "The job's processes have not ended yet. Try again soon.", code="invalid_status")
        time.sleep(0.05)  # the job has just been cancelled, and its processes are ending
        job = store.get(job.shown["object"], job.id)
    if dependants := dependants_of(job, host, store):
        message = (
            f"These need the job's checkpoints: {', '.join(dependants)}. "
            "First delete those jobs or their checkpoints, and let those evaluations finish."
        )
        raise Refusal(409, message, code="job_in_use")
    checkpoints = run_of(job, host).path / "checkpoints"
    _remove(doomed := checkpoints.with_name(".checkpoints.deleted"))
    if checkpoints.exists():  # rename first, so that a half-deleted checkpoint is never taken for a complete one
        _remove(checkpoints.rename(doomed))
    return job


def _remove(folder: Path) -> None:
    if folder.is_symlink():  # the operator has moved it to another disk, so only the link is ours to delete
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)
