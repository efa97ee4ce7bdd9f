import subprocess
import sys
import zipfile

import pytest

import llm_rl
from llm_rl.cli.main import main
from llm_rl.training.display import _quote
from tests.launching import ROOT


@pytest.fixture
def train(llama, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(*overrides, recipe="quickstart"):
        small = [f"model.name={llama}", "sampling.backend=embedded", "run.steps=2", "evaluation.limit=4"]
        capfd.readouterr()
        code = main(["train", recipe, *small, "sampling.max_new_tokens=4", *overrides])
        return code, *capfd.readouterr()

    return run


def test_results_go_to_stdout_and_progress_to_stderr(train):
    code, out, err = train()
    assert code == 0
    assert out.startswith("Held-out pass@1: ")
    assert out.count("before") == out.count("after") == 3
    assert "Model: runs/quickstart/checkpoints/step-2" in out
    assert all(word in err for word in ("step 2/2", "reward", "flat", "truncated", "KL", "left"))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("sampling.groupsize=4", "Did you mean sampling.group_size?"),
        ("data.train=missing.jsonl", "There is no file"),
        ("data.train=empty.jsonl", "has no rows"),
        ("data.train=unusable.jsonl", "no usable row: 1 with no text"),
        ("data.max_prompt_tokens=3", "with a prompt over 3 tokens"),
        ("sampling.max_new_tokens=5000", "no room for a prompt"),
        ("model.name=./nowhere", "does not exist"),
        ("model.name=.", "Set model.name to"),
        ("rewards=[{type: python, function: 'gone.py:f'}]", "no reward file"),
        ("rewards=[{type: python, function: 'mine.py:scoer'}]", "Did you mean score?"),
        ("rewards=[{type: python, function: 'mine.py:score'}]", "missing a required argument: 'solution'"),
        ("sampling.servers=ftp://node", "an address such as"),
        ("sampling.drop_flat=maths", "one of the run's rewards: math"),
        ("run.dir=mine.py", "not a run folder"),
    ],
)
def test_bad_input_exits_2_with_the_fix_before_weights_load(train, tmp_path, monkeypatch, override, expected):
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "unusable.jsonl").write_text('{"prompt": " ", "answer": "1"}\n{"prompt": "a", "answer": ""}\n')
    (tmp_path / "mine.py").write_text("def score(completions, solution): ...")
    monkeypatch.setattr("llm_rl.training.starting.load_policy", lambda *_: pytest.fail("weights were loaded"))
    code, out, err = train(override)
    assert (code, out) == (2, "")
    assert expected in err
    assert len(err.splitlines()) <= 3
    assert not (tmp_path / "runs").exists()


def test_a_missing_recipe_lists_the_shipped_ones(train):
    code, _, err = train(recipe="quickstrat")
    assert code == 2
    assert "quickstart" in err


def test_replies_cannot_steer_the_terminal():
    assert _quote("a\x1b[2J\n[bold]b") == r"a\x1b[2J [bold]b"


@pytest.mark.parametrize(
    "code", ["import reward_models as r; assert r.grade('2', '2').reward", "import llm_rl.cli.main"]
)
def test_the_command_and_the_rewards_start_without_torch(code):
    subprocess.run([sys.executable, "-c", f"{code}; import sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.slow
def test_the_wheel_trains_a_shipped_recipe_outside_the_checkout(llama, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site" / "llm_rl" / "launch" / "zero2.yaml").is_file()
    assert (tmp_path / "site" / "llm_rl" / "recipes" / "recipe.schema.json").is_file()
    assert next(tmp_path.glob("*.whl")).name.startswith(f"llm_rl-{llm_rl.__version__}-")
    command = [sys.executable, "-m", "llm_rl", "train", "quickstart", f"model.name={llama}", "run.steps=1"]
    subprocess.run([*command, "sampling.backend=embedded", "run.eval_every=0"], cwd=tmp_path / "site", check=True)
    assert (tmp_path / "site" / "runs" / "quickstart" / "checkpoints" / "step-1").is_dir()
