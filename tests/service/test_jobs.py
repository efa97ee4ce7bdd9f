"""Real jobs, through the real openai client."""

import io
import json
import tarfile
from contextlib import closing

import openai
import pytest
import torch
from openai.types.fine_tuning import FineTuningJob, FineTuningJobEvent
from openai.types.fine_tuning.jobs import FineTuningJobCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_rl.config.recipe_files import load_recipe, write_recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.service.fitting import fit_to_host
from tests import tiny
from tests.launching import read_lines, wait_until
from tests.service.serving import ENDLESS, SMALL, Service, method

pytestmark = pytest.mark.slow
STRAYING = """
import subprocess
subprocess.run("setsid sleep 600 &", shell=True)
def stray(completions): return [0.0] * len(completions)
"""
EXITING = """
import ctypes
def leave(completions, trainer_state):
    if trainer_state.global_step == 3:
        ctypes.CDLL(None).exit(0)
    return [0.0] * len(completions)
"""


def steps_run(service, job):
    return [row["step"] for row in read_lines(service.job_folder(job) / "run" / "metrics.jsonl")]


def test_a_job_from_upload_to_a_loaded_model(service, tmp_path):
    hyperparameters = {"batch_size": 4, "n_epochs": 12, "learning_rate_multiplier": 50, "eval_interval": 60}
    job = service.jobs.create(
        model="tiny",
        training_file=service.upload(),
        validation_file=service.upload(b"prompt;digit\nother;7\n", "held out.CSV"),
        method=method(**hyperparameters),
        suffix="sevens",
        seed=0,
        extra_body={"overrides": SMALL},
    )
    wait_until(lambda: service.step_of(job) >= 2, process=service.process)
    assert service.jobs.pause(job.id).status == "paused"
    wait_until(lambda: not service.processes_of(job))
    paused_at = service.jobs.checkpoints.list(job.id).data[0].step_number
    assert 2 <= paused_at == steps_run(service, job)[-1] < 120
    service.jobs.resume(job.id)
    job = service.wait_for(job, "succeeded")

    events, checkpoints = (
        list(route(job.id, limit=2)) for route in (service.jobs.list_events, service.jobs.checkpoints.list)
    )
    for kind, each in (
        (FineTuningJob, job),
        (FineTuningJobEvent, events[1]),
        (FineTuningJobCheckpoint, checkpoints[0]),
    ):
        kind.model_validate(each.to_dict())
    steps = [event.data for event in reversed(events) if "flat_groups" in event.data]
    assert [row["step"] for row in steps] == list(range(1, 121))
    assert sum(row["reward"] for row in steps[-10:]) > sum(row["reward"] for row in steps[:10]) + 3
    assert [each.step_number for each in checkpoints] == sorted({paused_at, *range(20, 121, 20)}, reverse=True)
    assert job.fine_tuned_model == f"ft:tiny:sevens:{job.id}"

    archive = service.client.files.content(job.result_files[0]).content
    assert archive == service.http.get(f"/v1/fine_tuning/jobs/{job.id}/model").content
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(tmp_path, filter="data")
    trained = tiny.load_naive(service.job_folder(job) / "run" / "checkpoints" / "step-120").state_dict()
    assert tiny.relative_error(AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict(), trained) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == tiny.TEMPLATE

    request = {"targets": ["tiny", job.fine_tuned_model], "data": [job.training_file], "samples": 2}
    path = "/v1/evaluations/" + service.http.post("/v1/evaluations", json=request).json()["id"]
    wait_until(lambda: service.http.get(path).json()["finished_at"])
    evaluation = service.http.get(path).json()
    assert evaluation["error"] is None
    assert [row["target"] for row in evaluation["results"]] == request["targets"]
    assert evaluation["comparisons"][0]["verdict"] == "better"
    assert (
        len(json.loads(service.client.files.content(evaluation["result_files"][0]).text)["results"][0]["replies"]) == 80
    )


def test_the_queue_survives_a_killed_service_a_lost_job_and_a_stop(llama, tmp_path):
    with closing(Service(tmp_path, llama)) as service:
        first = service.start().create(*ENDLESS, "run.save_every=5")
        broken = service.create(training_file=service.upload(b'{"prompt": "no digit"}'))
        last = service.create("run.steps=2")
        wait_until(lambda: service.step_of(first) > 5, process=service.process)
        processes = service.processes_of(first)

        service.process.kill()
        service.process.wait()
        reached = steps_run(service, first)[-1]
        service.start()
        wait_until(lambda: service.step_of(first) > reached + 5, process=service.process)
        assert service.processes_of(first) == processes
        assert [job.status for job in service.jobs.list()] == ["queued", "queued", "running"]

        for process in (service.process, *processes):  # as in a power cut
            process.kill()
        service.process.wait()
        reached = steps_run(service, first)[-1]
        service.start()
        wait_until(lambda: service.step_of(first) > reached + 5, process=service.process)

        service.process.terminate()
        service.process.wait(60)
        assert not service.processes_of(first)
        steps = steps_run(service, first)
        assert steps == list(range(1, len(steps) + 1))
        assert service.start().jobs.checkpoints.list(first.id).data[0].step_number == steps[-1]

        service.wait_for(first, "running")
        service.jobs.cancel(first.id)
        message = service.wait_for(broken, "failed").error.message
        assert "item.digit" in message
        assert "columns are: prompt" in message
        service.wait_for(last, "succeeded")
        assert [event.message for event in service.jobs.list_events(last.id)].count("The job is running.") == 1


@pytest.mark.parametrize("launch", [[], pytest.param(["--launch", "zero2"], marks=pytest.mark.deepspeed)], ids=str)
def test_cancel_leaves_no_process_behind(llama, tmp_path, launch):
    (tmp_path / "stray.py").write_text(STRAYING)
    with closing(Service(tmp_path, llama, "--reward", "stray.py:stray", *launch)) as service:
        job = service.start().create(*ENDLESS, rewards=[{"type": "python", "function": "stray"}])
        wait_until(lambda: service.step_of(job), process=service.process)
        assert [process.name() for process in service.processes_of(job)].count("sleep") == 1 + bool(launch)
        with pytest.raises(openai.ConflictError, match=job.id):
            service.client.files.delete(job.training_file)
        assert service.jobs.cancel(job.id).status == "cancelled"
        wait_until(lambda: not service.processes_of(job), seconds=5)
        with pytest.raises(openai.ConflictError, match="cancelled"):
            service.jobs.resume(job.id)


def test_a_run_that_exits_early_with_status_0_fails_and_is_not_exported(llama, tmp_path):
    (tmp_path / "exiting.py").write_text(EXITING)
    with closing(Service(tmp_path, llama, "--reward", "exiting.py:leave")) as service:
        job = service.start().create(
            "run.steps=9", "run.save_every=2", rewards=[{"type": "python", "function": "leave"}]
        )
        message = service.wait_for(job, "failed").error.message
    assert message.startswith("Training stopped after step 3, before it had finished.")
    assert message.endswith("\nStep 2 is saved, and resuming goes on from there.")
    assert not (service.job_folder(job) / "model.tar").exists()


def test_a_model_too_large_for_the_host_gets_lora_or_a_message(recipe, large, tmp_path):
    def fit(gib):
        write_recipe(load_recipe(recipe, [f"model={{name: {large}}}"]), tmp_path / "recipe.yaml")
        fit_to_host(tmp_path / "recipe.yaml", Ranks(torch.device("cuda"), assumed_memory=gib << 30))
        fitted = load_recipe(tmp_path / "recipe.yaml")
        return bool(fitted.model.lora), fitted.peak_lr

    assert [fit(400), fit(48)] == [(False, 0.001), (True, 0.01)]
    with pytest.raises(SystemExit, match="Even with LoRA"):
        fit(8)
