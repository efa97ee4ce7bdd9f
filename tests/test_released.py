"""Run folders that a release wrote open whole."""

import json
import statistics
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import llm_rl
from llm_rl.cli.main import main
from llm_rl.runs import formats
from tests.launching import read_lines
from tests.released.project import unpack
from tests.released.write_archive import LORA
from tests.run_folders import contents

RUNS = {"full": [], "lora": LORA}
pytestmark = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(params=[False, True], ids=["in place", "moved"])
def project(request, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(project := unpack(tmp_path, has_moved=request.param))
    return project


def logged_score(run, step):
    return statistics.fmean(row["reward"] for row in read_lines(run / "rollouts" / f"eval-{step}.jsonl"))


def test_a_finished_run_is_read_with_todays_scores_and_left_as_it_is(project, name):
    before = contents(project / "runs")
    result = llm_rl.train("full.yaml", RUNS[name])
    assert contents(project / "runs") == before
    assert [row["score"] for row in result.evaluations] == pytest.approx(
        [logged_score(result.run_dir, step) for step in (0, 2, 4, 6)]
    )
    assert result.evaluations[-1]["metric"] == {"full": "mean reward", "lora": "pass@1"}[name]
    assert result.comparison["problems"] == 10
    with pytest.raises(llm_rl.InputError, match=r"optimizer\.lr changed from 0\.01 to 0\.5"):
        llm_rl.train("full.yaml", [*RUNS[name], "optimizer.lr=0.5"])
    with pytest.raises(llm_rl.InputError, match=r'sampling\.stop changed from \[\] to \["x"\]'):
        llm_rl.train("full.yaml", [*RUNS[name], "sampling.stop=x"])
    with pytest.raises(llm_rl.InputError, match=r"another run: data\.order was 'shuffled' and is now 'file'"):
        llm_rl.train("full.yaml", [*RUNS[name], "data.order=file"])


def test_it_resumes_with_its_optimizer_its_coefficient_and_its_logs(project, name):
    run = Path("runs", name)
    metrics, saved = read_lines(run / "metrics.jsonl"), run / "checkpoints" / "step-6" / "training"
    progress, moments = json.loads((saved / "progress.json").read_text()), load_file(saved / "exp_avg_sq.safetensors")
    result = llm_rl.train("full.yaml", [*RUNS[name], "run.steps=7"])
    assert result.metrics[:6] == metrics
    assert result.metrics[6]["kl_coef"] == progress["coefficients"]["kl_coef"] != 0.02
    assert [row["step"] for row in result.evaluations] == [0, 2, 4, 6, 7]
    after = load_file(result.checkpoint / "training" / "exp_avg_sq.safetensors")
    assert all((after[key] >= 0.98 * value).all() for key, value in moments.items())
    assert "From step 7: run.steps changed from 6 to 7" in result.changes
    assert json.loads((run / "run.json").read_text())["format"] == formats.FORMAT_VERSION


@pytest.mark.slow
def test_it_is_evaluated_and_exported_from_elsewhere(project, name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run = project / "runs" / name
    results = llm_rl.evaluate(run, samples=2).results
    assert [(row["step"], row["problems"]) for row in results] == [(0, 10), (2, 10), (4, 10), (6, 10)]
    if name == "lora":  # in fp32, any processor draws the same replies
        assert [row["score"] for row in results] == pytest.approx([logged_score(run, s) for s in (0, 2, 4, 6)])
    assert not llm_rl.evaluate(run, project / "rows.jsonl").results[0]["held_out"]

    assert main(["export", str(run), "exported"]) == 0
    exported, start = (AutoModelForCausalLM.from_pretrained(path) for path in ("exported", project / "model"))
    tokens = torch.arange(9)[None]
    assert not torch.allclose(exported(tokens).logits.float(), start(tokens).logits, atol=0.05)
    score = format(logged_score(run, 6), ".3f" if name == "full" else ".1%")
    assert f"| 6 | {score} |" in Path("exported", "README.md").read_text()


def test_a_later_format_upgrades_it_and_only_a_newer_one_is_refused(project, name, monkeypatch):
    manifest = project / "runs" / name / "run.json"
    record = manifest.parent / "checkpoints" / "step-6" / "training" / "progress.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"no longer used": 1}))
    monkeypatch.setitem(formats._UPGRADES, formats.FORMAT_VERSION, lambda manifest, _: manifest)
    monkeypatch.setattr(formats, "FORMAT_VERSION", formats.FORMAT_VERSION + 1)
    assert llm_rl.train("full.yaml", RUNS[name]).checkpoint.name == "step-6"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(llm_rl.InputError, match="newer llm-rl"):
        llm_rl.train("full.yaml", RUNS[name])
