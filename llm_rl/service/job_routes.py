"""The routes under /v1/fine_tuning/jobs, /v1/evaluations, /v1/models and /v1/offers.

A route's docstring is its description in the API reference.
"""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse

from llm_rl.config.recipe_files import shipped_recipes
from llm_rl.records import Row
from llm_rl.service.deleting import delete_checkpoints, delete_job
from llm_rl.service.dependencies import check_may_resume
from llm_rl.service.file_routes import download
from llm_rl.service.host import Host
from llm_rl.service.queue import Queue
from llm_rl.service.refusals import Refusal
from llm_rl.service.requests import EvaluationRequest, FineTuningRequest, Paging
from llm_rl.service.results import checkpoint_id, checkpoints_of
from llm_rl.service.store import UNFINISHED, Store, listing
from llm_rl.service.submitting import evaluation_job, fine_tuning_job

Page = Annotated[Paging, Query()]

_MAX_FILTERS = 16


def fine_tuning_routes(host: Host, store: Store, queue: Queue) -> APIRouter:
    router = APIRouter(prefix="/v1/fine_tuning/jobs", tags=["Fine-tuning"])

    @router.post("")
    def create_job(request: FineTuningRequest) -> Row:
        with queue.dependency_lock:
            job, files = fine_tuning_job(request, host, store)
            queue.submit(job, files)
        return job.shown

    @router.get("")
    def list_jobs(
        request: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=10_000)] = 20
    ) -> Row:
        """Lists jobs, newest first. `metadata[KEY]=VALUE` filters them, and `metadata=null` lists those with none."""
        having: list[tuple[str, str, str | None]] = []
        for key, value in request.query_params.items():
            if (match := re.fullmatch(r"metadata\[(.*)\]", key)) and len(having) < _MAX_FILTERS:
                having.append(("$.metadata", match[1], value))
            elif (key, value) == ("metadata", "null"):
                having.append(("$", "metadata", None))
            elif key not in ("after", "limit"):
                raise Refusal(400, f"{key[:100]} is not supported here.", key[:100])
        return store.page("fine_tuning.job", after, limit, having=having)

    @router.get("/{job_id}")
    def retrieve_job(job_id: str) -> Row:
        return store.get("fine_tuning.job", job_id).shown

    @router.delete("/{job_id}")
    def delete_fine_tuning_job(job_id: str) -> Row:
        """Deletes a job with its checkpoints, logs, events and model, unless it is unfinished or another needs it."""
        with queue.dependency_lock:
            return delete_job(store.get("fine_tuning.job", job_id), host, store)

    @router.get("/{job_id}/events")
    def list_events(job_id: str, page: Page) -> Row:
        """Lists the job's events, newest first."""
        return store.page("fine_tuning.job.event", page.after, page.limit, store.get("fine_tuning.job", job_id).id)

    @router.get("/{job_id}/checkpoints")
    def list_checkpoints(job_id: str, page: Page) -> Row:
        """Lists checkpoints, newest first. Each one's name can be another job's model or an evaluation's target."""
        checkpoints = list(checkpoints_of(job := store.get("fine_tuning.job", job_id), host))
        if page.after is not None:  # compare steps, because the run may have deleted that checkpoint
            if not (after := re.fullmatch(checkpoint_id(job, "([0-9]{1,12})"), page.after)):
                raise Refusal(400, "after must be the id of one of this job's checkpoints.", "after")
            checkpoints = [each for each in checkpoints if each["step_number"] < int(after[1])]
        return listing(checkpoints, page.limit)

    @router.delete("/{job_id}/checkpoints")
    def delete_job_checkpoints(job_id: str) -> Row:
        """Deletes all checkpoints, unless the job is unfinished or another needs it. Logs, scores and model stay."""
        with queue.dependency_lock:
            return delete_checkpoints(store.get("fine_tuning.job", job_id), host, store)

    @router.get("/{job_id}/model", response_class=FileResponse)
    def download_model(job_id: str) -> FileResponse:
        """Returns the exported model as a tar archive, which is also the job's only result file."""
        job = store.get("fine_tuning.job", job_id).shown
        if not job["result_files"]:
            raise Refusal(409, f"Only a job that has succeeded has a model. This one's status is {job['status']}.")
        return download(store.get("file", job["result_files"][0]), host)

    @router.post("/{job_id}/cancel")
    def cancel_job(job_id: str) -> Row:
        """Ends the job's processes at once. Its checkpoints stay."""
        return queue.change(store.get("fine_tuning.job", job_id), "cancelled", UNFINISHED).shown

    @router.post("/{job_id}/pause")
    def pause_job(job_id: str) -> Row:
        """Makes the job save its last complete step and free its devices for the next job."""
        return queue.change(store.get("fine_tuning.job", job_id), "paused", ("queued", "running")).shown

    @router.post("/{job_id}/resume")
    def resume_job(job_id: str) -> Row:
        """Returns a paused or failed job to its old place in the queue. It continues from its last checkpoint."""
        with queue.dependency_lock:
            check_may_resume(job := store.get("fine_tuning.job", job_id), host, store)
            return queue.change(job, "queued", ("paused", "failed")).shown

    return router


def evaluation_routes(host: Host, store: Store, queue: Queue) -> APIRouter:
    router = APIRouter(prefix="/v1/evaluations", tags=["Evaluations"])

    @router.post("")
    def create_evaluation(request: EvaluationRequest) -> Row:
        """Queues `llm-rl eval`. When it succeeds, it has results, comparisons, and a file with every reply."""
        with queue.dependency_lock:
            queue.submit(job := evaluation_job(request, host, store), {})
        return job.shown

    @router.get("")
    def list_evaluations(page: Page) -> Row:
        return store.page("evaluation.job", page.after, page.limit)

    @router.get("/{job_id}")
    def retrieve_evaluation(job_id: str) -> Row:
        return store.get("evaluation.job", job_id).shown

    @router.delete("/{job_id}")
    def delete_evaluation(job_id: str) -> Row:
        """Deletes an evaluation with its result file, unless it is unfinished."""
        with queue.dependency_lock:
            return delete_job(store.get("evaluation.job", job_id), host, store)

    @router.post("/{job_id}/cancel")
    def cancel_evaluation(job_id: str) -> Row:
        return queue.change(store.get("evaluation.job", job_id), "cancelled", UNFINISHED).shown

    return router


def offer_routes(host: Host) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["Offers"])

    @router.get("/models")
    def list_models() -> Row:
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "llm-rl"} for name in host.models]
        return {"object": "list", "data": models}

    @router.get("/offers")
    def list_offers() -> Row:
        """Lists the models, recipes and Python rewards that a job may name."""
        return {"models": list(host.models), "recipes": list(shipped_recipes()), "rewards": list(host.rewards)}

    return router
