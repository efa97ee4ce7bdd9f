"""A service folder that a release wrote opens whole."""

import io
import json
import sqlite3
import statistics
import tarfile
from contextlib import closing

import pytest

from tests.launching import read_lines, wait_until
from tests.released.project import WRITTEN_AT, unpack
from tests.service.serving import Service
from tests.service.staging import EVALUATIONS, JOBS, staged


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    project = unpack(tmp_path_factory.mktemp("released"))
    with closing(sqlite3.connect(project / "state" / "service.sqlite")) as database, database:
        database.execute("UPDATE objects SET private = replace(private, ?, ?)", [WRITTEN_AT, str(project)])
    with closing(Service(project, project / "model", "--reward", "digits=rewards.py:digits")) as service:
        yield service.start(fresh=True)


def test_everything_is_listed_and_served(released):
    get = released.http.get
    _, built, first = jobs = list(released.jobs.list())
    assert [job.status for job in jobs] == ["paused", "succeeded", "succeeded"]
    assert built.model == first.fine_tuned_model
    assert len([file for file in released.client.files.list() if released.client.files.content(file.id).content]) == 7
    steps = [len(read_lines(released.job_folder(job) / "run" / "metrics.jsonl")) for job in jobs]
    assert [released.step_of(job) for job in jobs] == steps
    assert [released.jobs.checkpoints.list(job.id).data[0].step_number for job in jobs] == steps
    metrics = released.jobs.checkpoints.list(first.id).data[0].metrics.to_dict()
    assert (metrics["valid_score"], metrics["valid_pass@1"], metrics["valid_main_reward"]) == (0, 0, "string_check")
    with tarfile.open(fileobj=io.BytesIO(get(f"{JOBS}/{first.id}/model").content)) as tar:
        assert "model/model.safetensors" in tar.getnames()

    runs = {run["id"]: run["name"] for run in get("/v1/runs").json()["data"]}
    assert sorted(runs.values())[-2:] == ["runs/full", "runs/lora"]
    assert len(runs) == 5
    for run, name in runs.items():
        summary = get(f"/v1/runs/{run}").json()
        assert summary["curves"]["step"] == list(range(1, summary["step"] + 1)) != []
        assert [row["step"] for row in summary["evaluations"]] == summary["evaluated_steps"]
        assert "model:" in get(f"/v1/runs/{run}/recipe").text
        for kind, step in [("step", summary["step"]), *(("eval", step) for step in summary["evaluated_steps"])]:
            rollouts = get(f"/v1/runs/{run}/rollouts", params={"kind": kind, "step": step}).json()
            assert rollouts["total"] > 0
            assert rollouts["is_pass_or_fail"] == (name != "runs/full")
        if name == "runs/full":
            logged = [row["reward"] for row in read_lines(released.folder / name / "rollouts" / "eval-6.jsonl")]
            assert summary["evaluations"][-1]["score"] == pytest.approx(statistics.fmean(logged))
            assert summary["scores"]["title"] == "Held-out mean reward"
            assert summary["comparison"]["problems"] == 10
    assert not any("libtorch" in region.path for region in released.process.memory_maps())


def test_a_job_that_another_was_built_on_is_kept(released):
    _, built, first = released.jobs.list()
    response = released.http.delete(f"{JOBS}/{first.id}/checkpoints")
    assert response.status_code == 409
    assert built.id in response.json()["error"]["message"]


@pytest.mark.slow
def test_the_paused_job_succeeds_and_the_finished_one_is_evaluated(released):
    paused, _, first = released.jobs.list()
    (earlier,) = released.http.get(EVALUATIONS).json()["data"]
    released.jobs.resume(paused.id)
    path = f"{EVALUATIONS}/{released.http.post(EVALUATIONS, json={'targets': [first.id]}).json()['id']}"
    released.wait_for(paused, "succeeded")
    events = list(released.jobs.list_events(paused.id, limit=100))[::-1]
    assert [event.data["step"] for event in events if "flat_groups" in event.data] == list(range(1, 41))
    assert events[-2].data["verdict"] == released.http.get(f"/v1/runs/{paused.id}").json()["comparison"]["verdict"]

    wait_until(lambda: released.http.get(path).json()["finished_at"], process=released.process)
    evaluation, keys = released.http.get(path).json(), ("target", "score", "interval", "metric", "main_reward")
    assert evaluation["error"] is None
    for now, then in zip(evaluation["results"], earlier["results"], strict=True):
        assert [now[key] for key in keys] == [then[key] for key in keys]
    assert evaluation["comparisons"] == earlier["comparisons"]


@pytest.mark.parametrize("has_replies", [True, False])
def test_a_stored_evaluation_of_a_graded_reward_is_scored_again(tmp_path, has_replies):
    state = unpack(tmp_path) / "state"
    (path,) = state.glob("jobs/*/evaluation.json")
    report = json.loads(path.read_text())
    for row, score in zip(report["results"], (0.25, 0.75), strict=True):
        row["replies"] = [reply | {"reward": score, "rewards": {"digits": score}} for reply in row["replies"]]
    path.write_text(json.dumps(report)) if has_replies else path.unlink()
    for _ in range(2):
        with staged(state) as stage:
            (job,) = stage.http.get(EVALUATIONS).json()["data"]
        expected = [(0.25, None), (0.75, None)] if has_replies else [(None, 0)] * 2
        assert [(row["score"], row["pass@1"]) for row in job["results"]] == expected
        assert job["comparisons"][0]["difference"] == 0.5 * has_replies
        assert sum("earlier release" in note for note in job["notes"]) == 1
