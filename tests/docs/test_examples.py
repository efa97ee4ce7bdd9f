"""The code of the README, the tutorial and examples/ runs as it is written, on a tiny model and in small steps."""

import json
import runpy
import shlex
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import llm_rl
from llm_rl.cli.main import main
from tests.docs.pages import ROOT, code_blocks
from tests.forking import forked
from tests.launching import read_lines
from tests.service.serving import TOKEN, Service

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = [
    "sampling.prompts_per_step=4",
    "sampling.group_size=2",
    "sampling.max_new_tokens=4",
    "run.steps=2",
    "evaluation.limit=4",
]
NEEDS_GPUS = "# These need GPUs:"


@pytest.fixture(autouse=True)
def checkout(llama, tmp_path, monkeypatch):
    """Works in a folder that has examples/ and mine.jsonl, and in which the model's hub name leads to a tiny model."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(llama, tmp_path / MODEL)
    rows = [{"prompt": f"What is 6 * {number}?", "answer": str(6 * number)} for number in range(20)]
    (tmp_path / "mine.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    train = llm_rl.train

    def train_briefly(recipe, overrides=(), **keywords):
        return train(recipe, [*overrides, *SMALL], **keywords)

    monkeypatch.setattr(llm_rl, "train", train_briefly)


def run_commands(block):
    """Runs the lines that start llm-rl or a script. It skips those that install, serve or need GPUs."""
    for line in block.partition(NEEDS_GPUS)[0].splitlines():
        match shlex.split(line, comments=True):
            case [] | ["pip" | "export" | "source", *_] | ["make", "install" | "test"] | ["llm-rl", "serve"]:
                pass
            case ["make", "quickstart"]:
                assert main(["train", "quickstart"]) == 0
            case ["llm-rl", "eval", *arguments]:
                assert main(["eval", *arguments, "--limit", "4"]) == 0, line
            case ["llm-rl", *arguments]:
                assert main(arguments) == 0, line
            case ["python", script, *arguments]:
                with pytest.MonkeyPatch.context() as patch, forked():
                    patch.setattr(sys, "argv", [script, *arguments])
                    runpy.run_path(script, run_name="__main__")
            case _:
                pytest.fail(f"This test does not know how to run: {line}")


def run_page(page):
    """Runs a page's blocks in order, apart from the service's example."""
    for language, block in code_blocks(page, "bash", "python"):
        if language == "bash":
            run_commands(block)
        elif "openai" not in block:
            exec(compile(block, page, "exec"), {"__name__": "__main__"})


def replaced(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


def test_the_readme():
    run_page("README.md")
    assert {run.name for run in Path("runs").iterdir()} == {"quickstart", "lora", "mine", "brief"}
    assert Path("runs/lora/checkpoints/step-2/adapter_config.json").exists()
    assert read_lines(Path("runs/brief/metrics.jsonl"))[-1]["reward/brief"] == 1
    assert Path("scores.png").exists()
    AutoModelForCausalLM.from_pretrained("my-model")


@pytest.mark.filterwarnings("ignore:deprecated")  # the openai client says so of all fine-tuning calls
def test_the_readmes_service_example(llama, tmp_path, monkeypatch):
    (example,) = [block for _, block in code_blocks("README.md", "python") if "openai" in block]
    monkeypatch.setenv("LLM_RL_API_KEY", TOKEN)
    with closing(Service(tmp_path, llama, "--model", f"{MODEL}={llama}")) as service:
        example = replaced(example, "http://127.0.0.1:8080", service.start().url)
        example = replaced(example, '"recipe": "quickstart"', f'"recipe": "quickstart", "overrides": {SMALL}')
        example = replaced(example, "time.sleep(10)", "time.sleep(0.2)")
        exec(compile(example, "README.md", "exec"), names := {})
    assert names["job"].status == "succeeded"
    assert names["tuned"].config.model_type == "llama"


def test_the_tutorial(capfd):
    run_page("docs/tutorial.md")
    printed = "".join(capfd.readouterr())
    (_, data_report), *_ = code_blocks("docs/tutorial.md", "text")  # the later outputs depend on the model
    assert [line for line in data_report.splitlines() if line not in printed] == []
    assert Path("sums-model/README.md").exists()


@pytest.mark.parametrize(("language", "name"), [("yaml", "sums.yaml"), ("csv", "sums.csv")])
def test_the_tutorial_quotes_its_files(language, name):
    (_, quoted), *_ = code_blocks("docs/tutorial.md", language)
    assert quoted in Path("examples", name).read_text()


def test_the_examples():
    run_page("examples/README.md")
    assert Path("best-model/README.md").exists()
    assert "reward/uses_the_word" in read_lines(Path("runs/own-reward/metrics.jsonl"))[0]
    rollouts = [row for log in Path("runs/mixture/rollouts").glob("step-*") for row in read_lines(log)]
    assert {row["main_reward"] for row in rollouts} == {"math", "uses_the_word"}
