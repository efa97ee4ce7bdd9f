"""Short runs on a tiny model must give the numbers in golden.json, so that no refactoring changes training unnoticed.

After a change that is meant to alter them, record new numbers with `python -m tests.golden.test_golden_runs`.
"""

import json
import os
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import llm_rl
from tests import tiny

GOLDEN = Path(__file__).with_name("golden.json")
RUNS = {
    "clip": ["algorithm={loss: {type: clip}, minibatches: 2, epochs: 2, kl: {coef: 0.05}}"],
    "spo": ["algorithm={loss: {type: spo}, minibatches: 2}", "memory.micro_batch_tokens=64"],
    "gae": ["algorithm={advantage: {type: gae}, minibatches: 2}"],
    "trpo": ["algorithm={loss: {type: trpo}}"],
    "lora": ["algorithm.minibatches=2", "model.lora={rank: 4}"],
}
METRICS = ("reward", "completion_tokens", "kl_old", "kl", "entropy", "grad_norm")


def numbers_of(name, model, folder):
    recipe = tiny.recipe_for(model, *RUNS[name], "optimizer.lr=1e-3", f"run={{dir: {folder}, steps: 2}}")
    rows = [{"prompt": f"item {number}"} for number in range(8)]
    result = llm_rl.train(recipe, rewards=[tiny.digit_share], dataset=rows)
    numbers = {f"step {row['step']} {key}": row[key] for row in result.metrics for key in METRICS}
    start = load_file(Path(model) / "model.safetensors")
    weights = load_file(next(Path(result.checkpoint).glob("*model*.safetensors")))
    # An adapter's B matrices start at zero, so their values are their change.
    trained = sorted(key for key in weights if key in start or "lora_B" in key)
    change = torch.cat([(weights[key] - start.get(key, 0)).flatten() for key in trained])
    wave = torch.arange(len(change), dtype=torch.float64).sin()
    return numbers | {
        "weight change, norm": change.norm().item(),
        "weight change, checksum": (change * wave).sum().item(),
    }


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_recorded_metrics_and_weights(name, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    found, recorded = numbers_of(name, llama, tmp_path / "run"), json.loads(GOLDEN.read_text())[name]
    # Processors round differently, and Adam turns a gradient near zero into a whole step in either direction.
    checksum = "weight change, checksum"
    assert found.pop(checksum) == pytest.approx(recorded.pop(checksum), abs=0.01 * recorded["weight change, norm"])
    assert found == pytest.approx(recorded, rel=2e-3, abs=1e-5)


if __name__ == "__main__":
    os.environ["ACCELERATE_USE_CPU"] = "true"
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save_model(Path(scratch) / "model")
        golden = {name: numbers_of(name, model, Path(scratch) / name) for name in RUNS}
    GOLDEN.write_text(json.dumps(golden, indent=2) + "\n")
