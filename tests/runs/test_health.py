"""A run that cannot learn says so, and only one that reaches its end succeeds."""

import asyncio
import ctypes
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import llm_rl
from llm_rl.config.recipe_files import write_recipe
from llm_rl.rewards import retries
from llm_rl.runs.diagnosis import diagnose
from llm_rl.runs.folder import RunFolder
from llm_rl.training.display import closing_report
from tests import tiny
from tests.forking import forked
from tests.launching import ROOT, read_lines
from tests.run_folders import metrics, saved_steps

pytestmark = pytest.mark.slow
LONG = ["run.steps=60", "run.eval_every=0", "run.save_every=0", "sampling.prompts_per_step=2"]


def constant(value):
    return lambda completions: [value] * len(completions)


@pytest.mark.parametrize(
    ("reward", "settings", "steps", "advice"),
    [
        (constant(None), [], 3, "None or NaN"),
        (constant(math.nan), [], 3, "None or NaN"),
        (constant(0), [], 20, "tells good replies from bad"),
        (constant(1), ["algorithm.advantage.type=gae"], 20, "too easy"),
        (constant(1), ["sampling.drop_flat=<lambda>"], 20, "too easy"),
        (lambda truncated: [random.random() * cut for cut in truncated], ["algorithm.mask_truncated=true"], 20, "mask"),
    ],
)
def test_a_run_without_signal_warns_and_then_stops(recipe, warnings, reward, settings, steps, advice):
    settings = [*settings, "sampling.max_new_tokens=1", "sampling.temperature=0.01"] if "mask" in advice else settings
    with pytest.raises(llm_rl.TrainingError, match=advice):
        llm_rl.train(recipe, [*LONG, *settings], rewards=reward)
    assert len(metrics(recipe)) == steps
    assert warnings.text.count("has learned nothing") == 1


def test_a_run_that_loses_its_signal_stops(recipe):
    def fades(completions, trainer_state):
        return [random.random() * (trainer_state.global_step < 2) for _ in completions]

    with pytest.raises(llm_rl.TrainingError, match=r"(?s)for 50 steps.*Step 52 is saved"):
        llm_rl.train(recipe, LONG, rewards=fades)


def test_a_short_run_without_signal_says_so_in_its_result(recipe):
    result = llm_rl.train(recipe, ["run.steps=1"], rewards=constant(0))
    assert [finding["kind"] for finding in result.findings] == ["no_signal"]
    assert "has learned nothing" in closing_report(result)


def test_a_reward_that_says_nothing_or_too_little_is_pointed_out(recipe):
    rewards = [{"function": tiny.digit_share, "weight": 1e-4}, constant(math.nan)]
    result = llm_rl.train(recipe, ["run.steps=3", "run.eval_every=0"], rewards=rewards)
    assert {"silent_reward", "tiny_advantages"} <= {finding["kind"] for finding in result.findings}


@pytest.mark.parametrize(
    ("shares", "warns"),
    [([0.75, 0.79, 0.74, 0.66, 0.65, 0.58, 0.41, 0.34, 0.22, 0.1], False), ([0.7] * 10, True), ([1] * 3, True)],
)
def test_replies_that_are_cut_off_are_no_fault_while_the_model_learns_to_finish(shares, warns):
    rows = [{"truncated": share, "reward": 0.1} for share in shares]
    assert any(list(diagnose(rows[:count])) for count in range(len(rows) + 1)) == warns


def misbehaving(seed, elsewhere):
    """A reward with misdeeds of its own choice, for a share of the replies or the calls, from some step on."""
    rng = random.Random(seed)

    def fail(error):
        raise error

    misdeeds = [
        lambda: 1 / 0,
        lambda: fail(ConnectionError()),
        lambda: fail(asyncio.CancelledError()),
        lambda: fail(MemoryError()),
        lambda: sys.exit(0),
        lambda: os._exit(0),
        lambda: os.chdir(elsewhere),
        lambda: torch.set_grad_enabled(False) and 1,
        lambda: torch.set_default_dtype(torch.float16),
        lambda: time.sleep(0.2) if rng.random() < 0.1 else None,
        *(lambda value=value: value for value in (math.nan, -math.inf, 1e308, 1e14, "a", {"score": 1}, [1, 2], {})),
    ]
    chosen, share, first_step = rng.sample(misdeeds, 3), rng.choice([0.05, 0.3, 1]), rng.randrange(4)
    is_per_reply = rng.random() < 0.6

    def reward(completions, trainer_state, log_extra, log_metric, **columns):
        def maybe(honest):
            return rng.choice(chosen)() if step >= first_step and rng.random() < share else honest

        step, trainer_state.max_steps = trainer_state.global_step, 0
        scores = tiny.digit_share(completions)
        log_extra(rng.choice(["error", "reward", "group", "note"]), [lambda: None] * len(scores))
        log_metric("figure", rng.choice([math.inf, -math.inf, math.nan, 1]))
        for values in filter(lambda values: isinstance(values, list), columns.values()):
            values.clear()
        return list(map(maybe, scores)) if is_per_reply else maybe(scores)

    async def later(**arguments):
        return reward(**arguments)

    return later if rng.random() < 0.3 else reward


@pytest.mark.parametrize("seed", range(24))
def test_with_any_misbehaviour_a_run_reaches_its_end_or_stops_with_a_cause_and_a_checkpoint(
    recipe, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(retries, "_PAUSES", (0, 0.001, 0.001))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    settings = ["run.dir=run", "run.reward_timeout_seconds=0.1", "evaluation.samples=2", "run.save_every=0"]
    rewards, folder = [misbehaving(seed, tmp_path / "elsewhere"), *[tiny.digit_share] * (seed % 2)], RunFolder("run")
    try:
        result = llm_rl.train(recipe, settings, rewards=rewards)
    except llm_rl.TrainingError as error:
        cause = str(error)
        last_trained = max((row["step"] for row in metrics(recipe) if row["optimizer_steps"]), default=0)
        assert ("The reward '" in cause or "None or NaN" in cause, folder.has_finished()) == (True, False)
        assert max(saved_steps(recipe), default=0) >= last_trained
        result = llm_rl.train(recipe, settings)
    assert (result.checkpoint.name, len(result.metrics), folder.has_finished()) == ("step-6", 6, True)
    assert not any(row["skipped_steps"] for row in result.metrics)
    assert closing_report(result)
    assert (Path.cwd(), list((tmp_path / "elsewhere").iterdir())) == (tmp_path, [])
    for row in result.metrics:
        replies = read_lines(result.run_dir / "rollouts" / f"step-{row['step']}.jsonl")
        assert row["reward_errors"] == sum("error" in reply for reply in replies) / len(replies)
        assert all(reply["advantage"] <= 0 for reply in replies if "error" in reply)


def test_a_surrogate_that_exits_does_not_end_the_run_as_a_success(recipe, tmp_path):
    (tmp_path / "own.py").write_text("def loss(ratio, advantages): return ratio if len(ratio) == 3 else exit(0)")
    with pytest.raises(llm_rl.TrainingError, match=r"sys\.exit"):
        llm_rl.train(recipe, [f"algorithm.loss={{type: python, function: '{tmp_path / 'own.py'}:loss'}}"])


def deadlocked(completions, trainer_state):
    from llm_rl.rewards import time_limits

    time_limits._STUCK_SECONDS = 1
    lock = ctypes.create_string_buffer(128)
    for _ in range(2 * (trainer_state.global_step == 3)):
        ctypes.CDLL(None).pthread_mutex_lock(lock)
    return tiny.digit_share(completions)


@pytest.mark.skipif(sys.platform != "linux", reason="it locks a mutex of the C library")
def test_a_reward_stuck_in_native_code_ends_the_process_with_a_cause_and_a_checkpoint(recipe, tmp_path):
    write_recipe(recipe, tmp_path / "recipe.yaml")
    settings = ["rewards.0.function=tests.runs.test_health:deadlocked", "run.reward_timeout_seconds=2"]
    command = [sys.executable, "-m", "llm_rl", "train", tmp_path / "recipe.yaml", *settings]
    with forked():
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "cannot be interrupted" in done.stderr, saved_steps(recipe)) == (1, True, [2, 3])
