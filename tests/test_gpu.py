"""The commands and the methods on a GPU, against what the CPU or one plain process gives."""

import subprocess
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import llm_rl
from llm_rl.cli.main import main
from llm_rl.config.recipe_files import load_recipe, write_recipe
from llm_rl.distributed.ranks import Ranks
from tests import tiny
from tests.launching import ROOT, launcher
from tests.run_folders import masters, metrics
from tests.service.serving import Service

pytestmark = pytest.mark.cuda
TUNINGS = pytest.mark.parametrize("lora", ["null", "{rank: 8}"], ids=["full", "lora"])
METHODS = [
    *(f"{method}, minibatches: 2" for method in (*tiny.FIRST_ORDER, "advantage: {type: gae}")),
    "loss: {type: trpo}",
]
GPU = Ranks(torch.device("cuda"))


@pytest.fixture
def recipe(recipe, monkeypatch, tmp_path):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return load_recipe(recipe, ["model.dtype=auto"])


def launch_config(folder, stage, offload):
    text = (ROOT / "launch" / "zero2.yaml").read_text().replace("zero_stage: 2", f"zero_stage: {stage}")
    if offload:
        text = text.replace("optimizer_device: none", "optimizer_device: cpu")
    if offload and stage == 3:
        text = text.replace("param_device: none", "param_device: cpu")
    (folder / "launch.yaml").write_text(text)
    return folder / "launch.yaml"


@pytest.mark.deepspeed
@TUNINGS
@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_zero_launch_learns_saves_and_resumes_in_bf16(recipe, tmp_path, stage, offload, lora):
    recipe = load_recipe(recipe, [f"model.lora={lora}", "algorithm.minibatches=1", "optimizer.lr=2e-3"])
    write_recipe(recipe, tmp_path / "recipe.yaml")
    options = ["--config_file", launch_config(tmp_path, stage, offload)]
    for steps, begins in {4: "Training steps 1", 16: "Resuming with steps 5"}.items():
        command = launcher("llm_rl", "train", tmp_path / "recipe.yaml", f"run.steps={steps}", ranks=1, options=options)
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-8000:]
        assert begins in done.stderr
        assert f"cuda, bfloat16, embedded sampler, ZeRO-{stage}{' with offload' * offload} on" in done.stderr

    alone = llm_rl.train(recipe, ["run.steps=1", f"run.dir={tmp_path / 'alone'}"]).metrics[0]
    assert metrics(recipe)[0]["reward"] == alone["reward"]
    assert metrics(recipe)[0]["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.01)
    result = llm_rl.train(recipe, ["run.steps=17"])  # one plain process goes on from ZeRO's checkpoint
    assert result.evaluations[-1]["reward"] > result.evaluations[0]["reward"] + 0.2
    assert max(row["sampler_gap"] for row in result.metrics) < 0.05


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_the_steps_that_it_takes_on_a_cpu(llama, method):
    settings = f"algorithm={{{method}, entropy_bonus: 0.01}}", "memory.micro_batch_tokens=40"
    rollouts = [replace(each, reward=each.advantages[0]) for each in tiny.make_rollouts(tiny.load_naive(llama))]
    moved = []
    for ranks in (GPU, tiny.CPU):
        learner = tiny.learner_for(llama, *settings, ranks=ranks)
        before = tiny.snapshot(learner)
        for _ in range(2):
            learner.update(rollouts, lr=1e-4)
        moved.append({name: master - before[name] for name, master in learner.state("master")})
    assert tiny.relative_error(*moved) < 0.02


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_across_a_resume(recipe, method):
    settings = [f"algorithm={{{method}}}", "run.save_every=0", "run.eval_every=16"]
    llm_rl.train(recipe, [*settings, "run.steps=2"])
    result = llm_rl.train(recipe, [*settings, "run.steps=32"])
    assert result.evaluations[-1]["reward"] > result.evaluations[0]["reward"] + 0.1


@TUNINGS
def test_a_run_and_its_export_score_as_in_training(recipe, tmp_path, lora):
    run = llm_rl.train(recipe, [f"model.lora={lora}", "run.steps=16", "run.save_every=0"])
    first, *_, last = llm_rl.evaluate(run.run_dir, samples=8).results
    assert last["reward"] > first["reward"] + 0.2
    assert [first["reward"], last["reward"]] == pytest.approx(
        [run.evaluations[at]["reward"] for at in (0, -1)], abs=0.03
    )

    assert main(["export", str(run.run_dir), str(tmp_path / "model"), "--dtype", "float32"]) == 0
    if lora == "null":
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        assert all(torch.equal(exported.get_parameter(name), value) for name, value in masters(run).items())
    _, again = llm_rl.evaluate([run.checkpoint, tmp_path / "model"], samples=8).results
    assert again["reward"] == pytest.approx(last["reward"], abs=0.05)


def test_the_service_runs_a_job_on_the_gpu(llama, tmp_path):
    with closing(Service(tmp_path, llama)) as service:
        job = service.wait_for(service.start(on_gpu=True).create("run.steps=3"), "succeeded")
        assert service.step_of(job) == 3
        assert "cuda, bfloat16" in (service.job_folder(job) / "log.txt").read_text()
