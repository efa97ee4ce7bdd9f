"""Planning the disk, and what is kept of earlier checkpoints."""

import re
import shutil
from pathlib import Path

import pytest

import llm_rl
from llm_rl.cli.main import main
from llm_rl.config.recipe_files import write_recipe
from llm_rl.planning.disk_estimate import DiskEstimate
from llm_rl.runs import checkpoints
from tests import tiny
from tests.run_folders import saved_steps

EVERY_STEP = ["run.steps=9", "run.eval_every=1", "evaluation.samples=1", "model.dtype=bfloat16"]


def best_at_3(completions, trainer_state):
    return [share - 10 * abs(trainer_state.global_step - 3) for share in tiny.digit_share(completions)]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        (["run.save_every=2"], [2, 3, 4, 6, 8, 9]),
        (["run.save_every=0", "run.keep_checkpoints=1"], [3, 9]),
        (["run.save_every=2", "run.keep_weights=best"], [3, 8, 9]),
    ],
)
@pytest.mark.slow
def test_the_best_step_is_always_there_and_the_estimate_covers_the_peak(recipe, monkeypatch, settings, kept):
    plans, sizes, flush = [], [], checkpoints.flush_to_disk

    def measuring(path):
        sizes.append(sum(file.stat().st_size for file in Path(recipe.run.dir).rglob("*.safetensors")))
        flush(path)

    monkeypatch.setattr(DiskEstimate, "check", lambda plan: plans.append(plan))
    monkeypatch.setattr(checkpoints, "flush_to_disk", measuring)
    result = llm_rl.train(recipe, [*EVERY_STEP, *settings], rewards=best_at_3)
    assert (saved_steps(recipe), result.best_checkpoint.name) == (kept, "step-3")
    masters = [path.relative_to(result.run_dir) for path in result.run_dir.glob("checkpoints/*/masters/*")]
    assert masters == [Path("checkpoints/step-3/masters/master.safetensors")]
    assert 0.99 < plans[0].needed / max(sizes) < 1.3


def test_the_best_checkpoint_of_a_finished_run_outlives_a_better_one(recipe):
    def best_at_1_then_4(completions, trainer_state):
        return [share + {1: 10, 4: 20}.get(trainer_state.global_step, 0) for share in tiny.digit_share(completions)]

    for steps in (2, 5):
        settings = [*EVERY_STEP, "run.save_every=0", "run.keep_checkpoints=1", f"run.steps={steps}"]
        llm_rl.train(recipe, settings, rewards=best_at_1_then_4)
    assert saved_steps(recipe) == [1, 2, 4, 5]


def test_the_best_checkpoint_survives_a_resume_that_replaces_its_score(recipe):
    settings = [*EVERY_STEP, "run.keep_weights=best", "run.keep_checkpoints=1"]
    llm_rl.train(recipe, [*settings, "run.steps=5"], rewards=best_at_3)
    with pytest.raises(llm_rl.TrainingError, match="AttributeError"):
        llm_rl.train(recipe, settings, rewards=lambda completions: [text.isdigt() for text in completions])
    assert saved_steps(recipe) == [3, 5]


def test_checkpoints_can_lie_on_another_disk(recipe, tmp_path):
    result = llm_rl.train(recipe, ["run.steps=1", "model.lora={rank: 4}"])
    result.checkpoint.parent.rename(tmp_path / "disk")
    result.checkpoint.parent.symlink_to(tmp_path / "disk")
    for target in (result.checkpoint, result.run_dir):
        row = llm_rl.evaluate(target, samples=8).results[-1]
        assert (row["step"], row["score"]) == (1, result.evaluations[-1]["score"])


def test_a_run_whose_checkpoints_cannot_fit_is_refused_at_the_start(recipe, large, tmp_path, monkeypatch, capfd):
    usage = shutil.disk_usage(tmp_path)._replace(free=450 * 2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    write_recipe(recipe, tmp_path / "recipe.yaml")
    settings = [f"model={{name: {large}, dtype: bfloat16}}", "run.steps=1000", "run.save_every=50", "run.eval_every=50"]
    assert main(["train", str(tmp_path / "recipe.yaml"), *settings]) == 2
    assert re.search(r"need 5\d\d.*450\.0 GiB free(.|\n)*run.keep_weights=best needs 3\d\d", capfd.readouterr().err)
    main(["check", str(tmp_path / "recipe.yaml"), *settings, "--gpu-memory", "80"])
    assert re.search(r"weights of 20 checkpoints +283\.7", capfd.readouterr().out)
