"""Kills, signals, full disks, damaged files and a lack of memory, in one process."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import llm_rl
import llm_rl.training.loop
from llm_rl.cli.main import main
from llm_rl.config.recipe_files import write_recipe
from llm_rl.learner.engine import STATE_KINDS, TorchEngine
from llm_rl.learner.policy_runner import PolicyRunner
from llm_rl.rollouts.collector import Collector
from tests.forking import forked
from tests.launching import wait_until
from tests.run_folders import contents, masters, metrics, repeatable, saved_steps

pytestmark = pytest.mark.slow
BACKENDS = ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)]


def in_new_process(recipe, *overrides):
    write_recipe(recipe, path := Path(recipe.run.dir).with_name("recipe.yaml"))
    with forked():
        return subprocess.Popen([sys.executable, "-m", "llm_rl", "train", path, *overrides])


def assert_same_run(result, expected):
    assert repeatable(result.metrics) == repeatable(expected.metrics)
    assert result.evaluations == expected.evaluations
    for kind in STATE_KINDS:
        assert all(torch.equal(masters(result, kind)[name], value) for name, value in masters(expected, kind).items())


def test_twenty_kills_change_nothing_even_with_one_checkpoint_kept(recipe, tmp_path):
    settings = ["run.steps=60", "run.save_every=1", "run.keep_checkpoints=1", "optimizer.lr=1e-4"]
    settings += ["model.dtype=bfloat16", "optimizer.schedule=cosine", "sampling.drop_flat=digit_share"]
    unbroken, rng = llm_rl.train(recipe, [*settings, f"run.dir={tmp_path / 'unbroken'}"]), random.Random(0)
    step_seconds, run, mid_save = unbroken.metrics[-1]["step_seconds"], Path(recipe.run.dir), 0
    for kill in range(20):
        process, before = in_new_process(recipe, *settings), saved_steps(recipe)
        if kill % 5:
            wait_until(lambda: saved_steps(recipe) != before)  # noqa: B023
        if kill % 3 == 1:
            while process.poll() is None and not any(run.glob("checkpoints/.*.partial")):
                time.sleep(0.001)
        else:
            time.sleep(rng.uniform(0, 2 * step_seconds))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        mid_save += any(run.glob("checkpoints/.*.partial"))
    assert mid_save
    resumed = llm_rl.train(recipe, settings)
    assert_same_run(resumed, unbroken)
    assert [path.parent.name for path in run.glob("checkpoints/*/training")] == ["step-60"]
    assert (resumed.checkpoint / "model.safetensors").read_bytes() == (
        unbroken.checkpoint / "model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_abandons_a_hanging_reward_and_saves(recipe, tmp_path, number):
    (tmp_path / "hangs.py").write_text(
        "import os, time\n"
        "def digit_share(completions, trainer_state):\n"
        "    if trainer_state.global_step == 3:\n"
        f"        os.kill(os.getpid(), {number})\n"
        "        time.sleep(600)\n"
        "    return [sum(map(str.isdigit, text)) / 8 for text in completions]\n"
    )
    write_recipe(recipe, tmp_path / "recipe.yaml")
    handler = signal.getsignal(number)
    code = main(["train", str(tmp_path / "recipe.yaml"), f"rewards.0.function={tmp_path / 'hangs.py'}:digit_share"])
    assert (code, saved_steps(recipe), signal.getsignal(number)) == (128 + number, [2, 3], handler)
    # Step 3's evaluation was abandoned, so the resumed run does it.
    assert_same_run(llm_rl.train(recipe), llm_rl.train(recipe, [f"run.dir={tmp_path / 'unbroken'}"]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_signal_abandons_sampling(recipe, monkeypatch, backend):
    """The signal comes as step 2 starts to sample, and that step's groups never reach the grader."""
    graded = []
    next_batch = Collector.next_batch

    def signal_then_sample(collector):
        if graded:
            os.kill(os.getpid(), signal.SIGTERM)
        return next_batch(collector)

    def grade_ignoring_signals(collector, groups):
        graded.append(1)
        return collector._plan.grader.score(groups)

    monkeypatch.setattr(Collector, "next_batch", signal_then_sample)
    monkeypatch.setattr(Collector, "_grade", grade_ignoring_signals)
    with pytest.raises(KeyboardInterrupt):
        llm_rl.train(recipe, [f"sampling.backend={backend}", "run.eval_every=0"])
    assert (graded, saved_steps(recipe)) == ([1], [1])


def test_a_signal_during_the_update_lets_it_finish(recipe, monkeypatch):
    step = PolicyRunner.step
    monkeypatch.setattr(PolicyRunner, "step", lambda *a: os.kill(os.getpid(), signal.SIGTERM) or step(*a))
    with pytest.raises(KeyboardInterrupt):
        llm_rl.train(recipe)
    assert (saved_steps(recipe), metrics(recipe)[-1]["optimizer_steps"]) == ([1], 2)


def test_five_steps_in_a_row_without_a_finite_gradient_stop_the_run(recipe, monkeypatch):
    """The gradient is NaN in steps 2 to 5, which is one step too few, and again from step 7 on."""
    backward = TorchEngine.backward

    def poisoned_backward(engine, loss):
        step = len(metrics(recipe)) + 1
        backward(engine, loss if step in (1, 6) else loss * torch.nan)

    settings = ["run.steps=20", "run.eval_every=0", "run.save_every=0"]
    with monkeypatch.context() as patch:
        patch.setattr(TorchEngine, "backward", poisoned_backward)
        with pytest.raises(llm_rl.TrainingError, match=r"No gradient was finite for 5 steps(.|\n)*Step 11 is saved"):
            llm_rl.train(recipe, settings)
    assert [row["skipped_steps"] for row in metrics(recipe)] == [0, 2, 2, 2, 2, 0, 2, 2, 2, 2, 2]
    resumed = llm_rl.train(recipe, [*settings, "run.steps=12"])
    assert resumed.metrics[-1]["optimizer_steps"] == 2
    assert all(value.isfinite().all() for value in masters(resumed).values())


def test_rewards_that_draw_random_numbers_resume_exactly(recipe, tmp_path):
    def noisy(completions):
        return [random.random() + np.random.rand() + torch.rand(()).item() for _ in completions]

    unbroken = llm_rl.train(recipe, [f"run.dir={tmp_path / 'unbroken'}"], rewards=noisy)
    llm_rl.train(recipe, ["run.steps=3"], rewards=noisy)
    assert_same_run(llm_rl.train(recipe, rewards=noisy), unbroken)
    assert len({row["reward"] for row in unbroken.metrics}) == 6


def test_retention_keeps_the_weights_of_earlier_checkpoints(recipe):
    result = llm_rl.train(recipe, ["run.save_every=0", "run.save_minutes=1e-9"])
    assert saved_steps(recipe) == [1, 2, 3, 4, 5, 6]
    assert sorted(path.parent.name for path in result.run_dir.glob("checkpoints/*/training")) == ["step-5", "step-6"]
    assert AutoModelForCausalLM.from_pretrained(result.run_dir / "checkpoints" / "step-1").config.hidden_size == 128


def test_a_model_larger_than_one_file_saves_loads_and_resumes(recipe, tmp_path, monkeypatch):
    unbroken = llm_rl.train(recipe, [f"run.dir={tmp_path / 'unbroken'}"])
    monkeypatch.setattr("llm_rl.policy.tensor_files.FILE_BYTES", 70_000)
    llm_rl.train(recipe, ["run.steps=3"])
    result = llm_rl.train(recipe)
    assert len(list(result.checkpoint.glob("model-*.safetensors"))) > 10
    saved = AutoModelForCausalLM.from_pretrained(result.checkpoint)
    assert all(torch.equal(saved.get_parameter(name), value) for name, value in masters(unbroken).items())


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": lambda folder: flip_a_byte(folder / "training" / "exp_avg.safetensors"),
    "a short file": lambda folder: os.truncate(folder / "model.safetensors", 1000),
    "a lost file": lambda folder: (folder / "training" / "master.safetensors").unlink(),
    "an empty config": lambda folder: (folder / "config.json").write_text(""),
    "an empty record": lambda folder: (folder / "training" / "progress.json").write_text(""),
    "another record": lambda folder: (folder / "training" / "progress.json").write_text("[]"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(recipe, tmp_path, damage):
    DAMAGE[damage](llm_rl.train(recipe, ["run.steps=3"]).checkpoint)
    assert_same_run(llm_rl.train(recipe), llm_rl.train(recipe, [f"run.dir={tmp_path / 'unbroken'}"]))
    assert len(list(Path(recipe.run.dir).glob("checkpoints/step-3.damaged-*/tokenizer.json"))) == 1


@pytest.mark.parametrize("damage", [DAMAGE["a flipped bit"], lambda folder: shutil.rmtree(folder / "training")])
def test_with_no_whole_checkpoint_nothing_is_touched(recipe, damage):
    damage(llm_rl.train(recipe, ["run.steps=3", "run.keep_checkpoints=1"]).checkpoint)
    before = contents(recipe.run.dir)
    with pytest.raises(llm_rl.InputError, match=r"Cannot resume from .*step-3"):
        llm_rl.train(recipe)
    assert contents(recipe.run.dir) == before


def test_a_checkpoint_without_checksums_still_resumes(recipe):
    record = llm_rl.train(recipe, ["run.steps=1"]).checkpoint / "training" / "progress.json"
    record.write_text(json.dumps({"step": 1, "prompts_seen": 4, "optimizer_steps": 2}))
    assert len(llm_rl.train(recipe).metrics) == 6


@pytest.mark.parametrize(("room", "named"), [(100_000, "step-4"), (10_000, "step-3.jsonl"), (100, "run.json")])
def test_a_full_disk_is_named_and_loses_no_checkpoint(recipe, tmp_path, room, named):
    """The limit on a file's size fails a write half-way, as a full disk does."""
    settings = ["run.keep_checkpoints=1", "run.eval_every=0", "sampling.group_size=16"]
    before = contents(llm_rl.train(recipe, [*settings, "run.steps=2"]).checkpoint)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch, open(os.devnull, "w") as nowhere:
        patch.setattr("sys.stderr", nowhere)  # pytest captures it in a file
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(llm_rl.TrainingError, match=f"Cannot write to .*{named}(.|\n)*disk is full"):
                llm_rl.train(recipe, settings)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(Path(recipe.run.dir, "checkpoints")) == before
    assert_same_run(llm_rl.train(recipe, settings), llm_rl.train(recipe, [*settings, f"run.dir={tmp_path / 'whole'}"]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_out_of_memory_names_the_setting_and_the_run_resumes_with_it(recipe, monkeypatch, device):
    """From step 4 on, a micro-batch of more than 40 tokens asks the real allocator for too much."""
    if device == "cuda":
        monkeypatch.delenv("ACCELERATE_USE_CPU")
    forward = PolicyRunner.logprobs

    def greedy_forward(runner, batch, *model):
        has_taken_six_steps = any(state["step"] >= 6 for state in runner.engine.optimizer.state.values())
        if has_taken_six_steps and not model and batch.inputs.token_ids.numel() > 40:
            torch.empty(1 << 60, dtype=torch.uint8, device=device)
        return forward(runner, batch, *model)

    monkeypatch.setattr(PolicyRunner, "logprobs", greedy_forward)
    with pytest.raises(llm_rl.TrainingError, match=r"Out of memory in the update(.|\n)*micro_batch_tokens=40"):
        llm_rl.train(recipe, ["memory.micro_batch_tokens=80"])
    assert saved_steps(recipe) == [2, 3]
    assert len(llm_rl.train(recipe, ["memory.micro_batch_tokens=40"]).metrics) == 6


def test_memory_stays_flat_over_500_steps(recipe):
    small = ["sampling.prompts_per_step=2", "sampling.max_new_tokens=4", "algorithm.minibatches=1"]
    small += ["optimizer.lr=1e-6"]  # a run that has mastered its task would stop
    process = in_new_process(recipe, *small, "run.steps=500", "run.save_every=25", "run.eval_every=25")
    process.wait()
    peaks = [row["peak_memory_gib"] * 1024 for row in metrics(recipe)]
    assert len(peaks) == 500
    assert peaks[-1] - peaks[99] < 8
