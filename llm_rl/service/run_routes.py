"""The routes under /v1/runs. They give the page its data, for both jobs and command-line runs."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from llm_rl.records import Row
from llm_rl.service.host import Host
from llm_rl.service.refusals import Json, Refusal
from llm_rl.service.rollout_groups import Outcome, groups_of
from llm_rl.service.store import Store
from llm_rl.service.watching import RunFinder, view_of

_LISTED_JOBS = 200


def run_routes(host: Host, store: Store) -> APIRouter:
    router = APIRouter(prefix="/v1/runs", tags=["Runs"])
    finder = RunFinder(host.run_folders)

    def folder_of(run_id: str) -> Path:
        if run_id.startswith("ftjob-"):
            return host.job_folder(store.get("fine_tuning.job", run_id).id) / "run"
        if found := finder.runs().get(run_id):
            return found[1]
        raise Refusal(404, f"There is no run {run_id[:100]!r}.", code="not_found")

    @router.get("")
    def list_runs() -> Json:
        """Lists the newest 200 jobs, then the runs in the watched folders, and the ids of unfinished evaluations."""
        runs = [
            {
                "id": job["id"],
                "name": job["user_provided_suffix"] or f"job {job['id'][6:12]}",
                "time": job["created_at"],
            }
            | {key: job[key] for key in ("model", "status", "error")}
            for job in store.page("fine_tuning.job", None, _LISTED_JOBS)["data"]
        ]
        evaluations = [job.id for job in store.active_jobs() if job.shown["object"] == "evaluation.job"]
        others: list[Row] = []
        for run_id, (name, path) in finder.runs().items():
            with suppress(FileNotFoundError):
                others.append({"id": run_id, "name": name, "time": int((path / "metrics.jsonl").stat().st_mtime)})
        runs += sorted(others, key=lambda run: -run["time"])
        return Json({"object": "list", "data": runs, "evaluations": evaluations})

    @router.get("/{run_id}")
    def retrieve_run(run_id: str) -> Response:
        """Returns a run's curves (up to 400 points), scores, verdict, changed settings and health warnings."""
        return Response(view_of(folder_of(run_id)).summary(), media_type="application/json")

    @router.get("/{run_id}/recipe", response_class=PlainTextResponse)
    def retrieve_recipe(run_id: str) -> Response:
        with suppress(FileNotFoundError):
            return PlainTextResponse((folder_of(run_id) / "recipe.yaml").read_bytes())
        raise Refusal(404, "The run has not begun yet.", code="not_found")

    @router.get("/{run_id}/rollouts")
    def list_rollouts(
        run_id: str,
        step: Annotated[int, Query(ge=0, le=10**9)],
        kind: Literal["step", "eval"] = "step",
        outcome: Outcome = "any",
        offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
    ) -> Json:
        """Lists the groups of one training step or evaluation."""
        folder = folder_of(run_id)
        grading = view_of(folder).grading(step, is_evaluation=kind == "eval")
        try:
            found = groups_of(folder / "rollouts" / f"{kind}-{step}.jsonl", grading, outcome)
        except FileNotFoundError:
            raise Refusal(404, f"The run has no such rollouts at step {step}.", "step", "not_found") from None
        groups = found["data"]
        return Json(found | {"object": "list", "data": groups[offset : offset + limit], "total": len(groups)})

    return router
