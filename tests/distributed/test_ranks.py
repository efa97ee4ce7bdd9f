"""Whole runs on several ranks under `accelerate launch`, and what happens when one of them fails."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

import llm_rl
from llm_rl.config.recipe_files import write_recipe
from tests import tiny
from tests.forking import forked
from tests.launching import free_port, has_ended, launch, launcher, running, wait_until
from tests.run_folders import masters, metrics, saved_steps

pytestmark = pytest.mark.deepspeed
LORA = "model.lora={rank: 8}"
ENDLESS = ["run.steps=100000", "run.save_every=5", "run.eval_every=0"]


@pytest.fixture
def train(recipe, tmp_path):
    write_recipe(recipe, tmp_path / "recipe.yaml")
    return ["llm_rl", "train", tmp_path / "recipe.yaml"]


def assert_its_ranks_end_when_killed(parent, seconds):
    workers = parent.children(recursive=True)
    try:
        parent.kill()
        wait_until(lambda: all(map(has_ended, workers)), seconds=seconds)
    finally:
        for worker in filter(lambda worker: not has_ended(worker), workers):
            worker.kill()


def assert_like(together, alone):
    for key in ("reward", "completion_tokens", "grad_norm", "kl"):
        assert [row[key] for row in together.metrics] == pytest.approx([row[key] for row in alone.metrics], rel=2e-3)
    for kind, tolerance in {"master": 1e-4, "exp_avg": 1e-2, "exp_avg_sq": 1e-2}.items():
        assert tiny.relative_error(masters(together, kind), masters(alone, kind)) < tolerance


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("zero2", ["sampling.backend=vllm", "run.trackers=tensorboard"]),
        ("zero3", ["sampling.backend=vllm", LORA]),
        ("zero3", ["sampling.backend=vllm", "sampling.tensor_parallel=2"]),
        ("zero3-offload", [LORA, "memory.activation_checkpointing=true"]),
    ],
    ids=str,
)
def test_two_ranks_sample_and_learn_what_one_process_does(recipe, train, tmp_path, config, settings):
    settings = [*settings, "sampling.prompts_per_step=3", "optimizer.lr=1e-4"]
    report = launch(*train, *settings, "run.steps=2", config=config)
    assert report.count("Held-out mean reward") == report.count("Model:") == 1
    settings += ["sampling.tensor_parallel=1", "run.steps=3"]
    alone = llm_rl.train(recipe, [*settings, f"run.dir={tmp_path / 'alone'}"])
    assert_like(llm_rl.train(recipe, settings), alone)  # one process goes on from the ranks' checkpoint


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["full", "lora"])
def test_a_run_moves_from_two_ranks_to_three_and_to_one_and_saves_the_trained_model(recipe, train, tmp_path, lora):
    settings = [*lora, "optimizer.lr=1e-4"]
    launch(*train, *settings, "run.steps=2", config="zero3" if lora else "zero2")
    launch(*train, *settings, "run.steps=4", config="zero3", ranks=3)
    checkpoint = tmp_path / "run" / "checkpoints" / "step-4"
    load = (
        "import sys, transformers, safetensors.torch as st;"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]);"
        "st.save_file(dict(model.named_parameters()), sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", load, checkpoint, tmp_path / "loaded"], check=True)
    loaded, start = load_file(tmp_path / "loaded"), tiny.learner_for(recipe.model.name, *lora).state("master")
    trained = load_file(checkpoint / "training" / "master.safetensors")
    assert all(torch.equal(loaded[name], trained[name]) and not torch.equal(trained[name], was) for name, was in start)
    assert_like(llm_rl.train(recipe, settings), llm_rl.train(recipe, [*settings, f"run.dir={tmp_path / 'alone'}"]))


def test_a_script_can_train_twice_under_one_launch(recipe, train):
    launch("tests.train_twice", train[2], "sampling.backend=vllm", "sampling.tensor_parallel=2", LORA, fresh=True)
    assert max(row["sampler_gap"] for row in metrics(recipe)) < 1e-3
    assert [row["step"] for row in metrics(recipe)] == [1, 2]


@pytest.mark.parametrize(("config", "ranks"), [("single-gpu", 1), ("single-gpu", 2)], ids=["alone", "plain multi-GPU"])
def test_a_plain_launch_trains_and_outlives_its_launcher_only_to_save(recipe, train, tmp_path, config, ranks):
    with running(
        launcher(*train, *ENDLESS, "run.save_every=0", config=config, ranks=ranks), tmp_path / "log"
    ) as parent:
        wait_until(lambda: len(metrics(recipe)) > 2, process=parent)
        assert_its_ranks_end_when_killed(parent, seconds=20)
    assert saved_steps(recipe) == [metrics(recipe)[-1]["step"]]


@pytest.mark.parametrize("fault", ["SIGUSR1", "SIGKILL", "SIGSTOP"])
def test_a_signal_to_one_of_two_machines_ends_both_in_time(recipe, train, tmp_path, fault):
    """SIGUSR1 asks for a save, SIGKILL is a dead rank, and SIGSTOP is a machine that hangs or is cut off."""
    command, log = [*train, *ENDLESS, "run.patience_seconds=4"], tmp_path / "log"
    options = {"config": "multi-node", "port": free_port()}
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(running(launcher(*command, **options, options=["--machine_rank", rank]), log))
            for rank in (0, 1)
        )
        wait_until(lambda: saved_steps(recipe), process=first)
        survivors, (victim,) = first.children(recursive=True), second.children()
        victim.send_signal(getattr(signal, fault))
        assert first.wait(4 + 15) != 0
        assert all(map(has_ended, survivors))
        if fault != "SIGSTOP":
            assert second.wait(15) != 0
    told = {
        "SIGUSR1": "Interrupted.",
        "SIGKILL": "error: Rank 0 lost another rank",
        "SIGSTOP": "Rank 1 has been silent",
    }
    assert told[fault] in log.read_text()
    step = saved_steps(recipe)[-1]
    assert fault != "SIGUSR1" or step == metrics(recipe)[-1]["step"]
    assert len(llm_rl.train(recipe, [*ENDLESS, f"run.steps={step + 1}"]).metrics) == step + 1


def test_ranks_whose_launcher_dies_as_they_start_do_not_stay(train, tmp_path):
    with running(launcher(*train, *ENDLESS), tmp_path / "log", fresh=True) as parent:
        wait_until(lambda: len(parent.children()) == 2 and all(c.num_threads() > 1 for c in parent.children()))
        assert_its_ranks_end_when_killed(parent, seconds=10)


def test_a_signal_to_an_idle_rank_abandons_the_busy_one(recipe, train, tmp_path):
    (tmp_path / "hangs.py").write_text(
        "import os, signal, time\n"
        "def digit_share(completions, trainer_state):\n"
        "    if trainer_state.global_step == 1:\n"
        "        time.sleep(600) if os.environ['RANK'] == '0' else os.kill(os.getpid(), signal.SIGUSR1)\n"
        "    return [len(text) for text in completions]\n"
    )
    command = launcher(*train, f"rewards.0.function={tmp_path / 'hangs.py'}:digit_share")
    with running(command, tmp_path / "log") as parent:
        assert parent.wait(90) != 0
    assert saved_steps(recipe) == [1]


def test_a_full_disk_on_the_main_rank_ends_all_ranks_with_its_message(recipe, train, tmp_path):
    command = launcher(*train, "run.eval_every=0", config="zero3")
    limited = (
        "import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (200 << 10, 200 << 10));"
        "os.execve(sys.executable, sys.argv[1:], os.environ)"
    )
    with forked():
        done = subprocess.run([sys.executable, "-c", limited, *command], capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "error: Cannot write to" in done.stderr
    assert "lost another rank" not in done.stderr
    assert list((tmp_path / "run" / "checkpoints").iterdir()) == []
