"""A run knows which weights it started from, and which settings held from which step."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

import llm_rl
from llm_rl.cli.main import main
from llm_rl.config.recipe_files import load_recipe
from tests import tiny
from tests.launching import read_lines
from tests.run_folders import contents, masters, repeatable

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def card_of(checkpoint, folder):
    assert main(["export", str(checkpoint), str(folder)]) == 0
    return (folder / "README.md").read_text()


def write_rows(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


@pytest.mark.parametrize("change", ["optimizer.lr=0.01", "algorithm.kl.coef=0.5", "rewards.0.weight=2", "run.steps=1"])
def test_a_finished_run_does_not_pass_for_one_with_other_settings(recipe, change):
    before = contents(llm_rl.train(recipe, ["run.steps=2"]).run_dir)
    with pytest.raises(llm_rl.InputError, match=f"{change.partition('=')[0].partition('.0')[0]} changed.*run.dir"):
        llm_rl.train(recipe, ["run.steps=2", change])
    assert llm_rl.train(recipe, ["run.steps=2", "memory.micro_batch_tokens=20"]).changes == []
    assert contents(recipe.run.dir) == before


def test_each_change_is_announced_and_recorded_with_its_step(recipe, warnings, tmp_path):
    llm_rl.train(recipe, ["run.steps=2", "optimizer.schedule=cosine"])
    result = llm_rl.train(recipe, ["optimizer={schedule: cosine, lr: 0.002}"])
    change = "From step 3: optimizer.lr changed from 0.001 to 0.002"
    assert change.replace(":", ",") in warnings.text
    assert f"jumps from 0.0005 to {result.metrics[2]['lr']:.3g} at step 3" in warnings.text
    assert change in result.changes
    assert change in (result.run_dir / "recipe.yaml").read_text()
    assert load_recipe(result.run_dir / "recipe.yaml").optimizer.lr == 0.002
    early, late = (card_of(result.run_dir / "checkpoints" / f"step-{n}", tmp_path / str(n)) for n in (2, 6))
    assert ("lr: 0.001" in early, "0.002" in early, "lr: 0.001" in late, change in late) == (True, False, True, True)


def test_a_change_that_never_trained_a_saved_step_is_forgotten(recipe):
    def interrupted(completions, trainer_state):
        if stops and trainer_state.global_step == 2:
            raise KeyboardInterrupt
        return tiny.digit_share(completions)

    stops = []
    llm_rl.train(recipe, ["run.steps=2"], rewards=interrupted)
    stops.append(True)
    with pytest.raises(KeyboardInterrupt):
        llm_rl.train(recipe, ["optimizer.lr=1"], rewards=interrupted)
    stops.clear()
    assert llm_rl.train(recipe, rewards=interrupted).changes == ["From step 3: run.steps changed from 2 to 6"]


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
def test_identical_weights_are_not_called_better_for_a_longer_limit(recipe, lora, tmp_path):
    settings = ["optimizer.lr=0", f"model.lora={lora}", "data.holdout=0.7"]
    short = llm_rl.train(recipe, [*settings, "run.steps=3"])
    long = llm_rl.train(recipe, [*settings, "sampling.max_new_tokens=32"])
    assert [row["step"] for row in long.evaluations] == [0, 3, 6]
    assert len({row["score"] for row in long.evaluations} - {short.evaluations[0]["score"]}) == 1
    assert (long.comparison["difference"], long.comparison["verdict"]) == (0, "cannot tell apart")
    assert "cannot tell them apart" in card_of(long.run_dir, tmp_path / "model")
    assert read_lines(long.run_dir / "superseded" / "1" / "eval.jsonl") == short.evaluations


@pytest.mark.parametrize("backend", ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_held_out_data_can_be_added_and_changes_no_weight(recipe, tmp_path, backend):
    base = ["data.holdout=null", f"sampling.backend={backend}"]
    added = [*base, f"data.eval={write_rows(tmp_path / 'more.jsonl', 'abcdef')}", "evaluation.limit=4"]
    llm_rl.train(recipe, [*base, "run.steps=2"])
    resumed, unbroken = (llm_rl.train(recipe, [*added, *own]) for own in ([], [f"run.dir={tmp_path / 'unbroken'}"]))
    assert (resumed.evaluations, repeatable(resumed.metrics)) == (unbroken.evaluations, repeatable(unbroken.metrics))
    assert tiny.relative_error(masters(resumed), masters(unbroken)) == 0
    finished = llm_rl.train(recipe, [*added, "evaluation.limit=5"])
    assert [(row["step"], row["problems"]) for row in finished.evaluations] == [(0, 5), (6, 5)]


def test_a_share_held_out_later_has_no_problem_that_was_trained_on(recipe):
    rows = [{"prompt": f"item {number}"} for number in range(60)]
    llm_rl.train(recipe, ["data.holdout=null", "run.steps=3"], dataset=rows)
    run = llm_rl.train(recipe, ["data.holdout=0.5"], dataset=rows).run_dir / "rollouts"
    trained, held_out = (
        {row["prompt"] for p in run.glob(f"{kind}-*") for row in read_lines(p)} for kind in ("step", "eval")
    )
    assert 18 <= len(held_out) < 30
    assert not trained & held_out


@pytest.mark.parametrize("before", ["{coef: 0}", "{coef: 0.02, target: 0.001}"])
def test_another_kl_coefficient_keeps_the_reference_and_the_optimizer(recipe, tmp_path, before):
    llm_rl.train(recipe, [f"algorithm.kl={before}", "run.steps=3"])
    shutil.copytree(recipe.run.dir, tmp_path / "copy")
    low, high = (
        llm_rl.train(recipe, [f"algorithm.kl={{coef: {coef}, target: 0.001}}", "run.steps=4", f"run.dir={folder}"])
        for coef, folder in ((1e-9, recipe.run.dir), (0.5, tmp_path / "copy"))
    )
    assert (low.metrics[3]["kl_coef"], high.metrics[3]["kl_coef"]) == (1e-9, 0.5)
    assert low.metrics[3]["kl"] == high.metrics[3]["kl"] > 1e-3
    assert json.loads((high.checkpoint / "training" / "progress.json").read_text())["optimizer_steps"] == 8


def test_a_limit_that_changes_which_prompts_fit_does_not_block_a_resume(recipe):
    rows = [{"prompt": f"item {number}"} for number in range(12)] + [{"prompt": "a" * 1008}]
    llm_rl.train(recipe, ["run.steps=1", "sampling.max_new_tokens=16"], dataset=rows)
    assert len(llm_rl.train(recipe, ["run.steps=2", "sampling.max_new_tokens=4"], dataset=rows).metrics) == 2


def test_an_edited_reward_grades_the_earlier_replies_again(recipe, tmp_path, warnings):
    source = "def digits(completions): return [{} + sum(map(str.isdigit, text)) / 8 for text in completions]"
    (path := tmp_path / "mine.py").write_text(source.format(0))
    settings = [f"rewards.0.function={path}:digits", "optimizer.lr=0"]
    before = llm_rl.train(recipe, [*settings, "run.steps=3"]).evaluations[0]["score"]
    path.write_text(source.format(10))
    result = llm_rl.train(recipe, settings)
    assert "From step 4, the code of digits changed" in warnings.text
    assert [row["score"] for row in result.evaluations] == pytest.approx([before + 10] * 3)


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_replies_that_are_graded_again_end_as_they_did(recipe, is_from_an_earlier_release):
    settings = [] if is_from_an_earlier_release else ["sampling.stop=[a, b]"]
    log = llm_rl.train(recipe, [*settings, "run.steps=1"]).run_dir / "rollouts" / "eval-0.jsonl"
    before = read_lines(log)
    assert len({row["stop_reason"] for row in before}) == (2 if is_from_an_earlier_release else 3)
    if is_from_an_earlier_release:  # a reward could then use this name for a note
        log.write_text("".join(json.dumps(row | {"stop_reason": "the judge finished"}) + "\n" for row in before))
    llm_rl.train(recipe, [*settings, "run.steps=2", "rewards.0.weight=2"])
    assert read_lines(log) == [row | {"reward": 2 * row["reward"]} for row in before]


def test_a_typo_in_the_reward_costs_nothing_once_it_is_fixed(recipe, tmp_path):
    (path := tmp_path / "mine.py").write_text("def digit_share(completions): return [lenn(c) for c in completions]")
    with pytest.raises(llm_rl.TrainingError, match=r"(?s)NameError.*afresh"):
        llm_rl.train(recipe, [f"rewards.0.function={path}:digit_share"])
    fixed, unbroken = llm_rl.train(recipe), llm_rl.train(recipe, [f"run.dir={tmp_path / 'unbroken'}"])
    assert (fixed.evaluations, repeatable(fixed.metrics)) == (unbroken.evaluations, repeatable(unbroken.metrics))


def test_other_weights_in_the_starting_models_place_are_refused(recipe, llama, tmp_path, capfd):
    model = Path(shutil.copytree(llama, tmp_path / "model"))
    settings = [f"model.name={model}", "model.lora={rank: 4}"]
    result = llm_rl.train(recipe, [*settings, "run.steps=1"])
    tiny.save_model(model, initializer_range=0.2)
    with pytest.raises(llm_rl.InputError, match="other weights"):
        llm_rl.train(recipe, settings)
    with pytest.raises(llm_rl.InputError, match="have changed"):
        llm_rl.train(recipe, [f"model.name={result.checkpoint}", f"run.dir={tmp_path / 'next'}"])
    for command in (
        ["export", result.run_dir, tmp_path / "out"],
        ["eval", result.run_dir],
        ["eval", result.checkpoint],
    ):
        assert (main(list(map(str, command))), "have changed" in capfd.readouterr().err) == (2, True)
    assert len(llm_rl.train(recipe, [*settings, f"model.name={llama}"]).metrics) == 6


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
def test_a_hub_model_is_pinned_to_its_revision(recipe, llama, tmp_path, monkeypatch, lora):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)

    def publish(commit, **config):
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        tiny.save_model(snapshot, **config)
        (repository / "refs" / "main").write_text(commit)

    publish("a" * 40)
    llm_rl.train(recipe, ["model.name=someone/tiny", f"model.lora={lora}", "run.steps=3"])
    publish("b" * 40, initializer_range=0.2)
    resumed = llm_rl.train(recipe, ["model.name=someone/tiny", f"model.lora={lora}"])
    unbroken = llm_rl.train(recipe, [f"model.lora={lora}", f"run.dir={tmp_path / 'unbroken'}"])
    assert repeatable(resumed.metrics) == repeatable(unbroken.metrics)
    results = llm_rl.evaluate(resumed.run_dir, samples=8).results
    assert [results[n]["score"] for n in (0, -1)] == [unbroken.evaluations[n]["score"] for n in (0, -1)]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_project_can_move(recipe, llama, tmp_path, monkeypatch, is_absolute):
    def train(project, *more):
        monkeypatch.chdir(project)
        here = f"{project}/" * is_absolute
        places = [
            f"model.name={here}model",
            f"data.train={here}data.jsonl",
            f"rewards.0.function={here}r.py:digit_share",
        ]
        return llm_rl.train(recipe, [*places, "model.lora={rank: 4}", "run.dir=runs/a", *more])

    shutil.copytree(llama, (old := tmp_path / "old") / "model")
    shutil.copy(recipe.data.train[0].name, old)
    (old / "r.py").write_text("from tests.tiny import digit_share")
    first = train(old, "run.steps=3")
    train(old, "run.steps=1", "run.dir=runs/b", f"model.name={first.checkpoint}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    new = old.rename(tmp_path / "elsewhere" / "new")
    assert llm_rl.evaluate(new / "runs" / "a", samples=8).results[-1]["score"] == first.evaluations[-1]["score"]
    assert len(llm_rl.evaluate(new / "runs" / "b").results) == 2
    assert "for 1 steps" in card_of(new / "runs" / "b", tmp_path / "model")
    assert train(new).changes == ["From step 4: run.steps changed from 3 to 6"]


def test_a_run_that_showed_the_model_nan_as_a_passage_does_not_resume_with_other_prompts(recipe):
    rows = [{"context": "nan" if number % 2 else "Text.", "prompt": f"item {number}"} for number in range(8)]
    with pytest.MonkeyPatch.context() as earlier_release:
        earlier_release.setattr("llm_rl.data.cells._MISSING_AS_TEXT", ())
        llm_rl.train(recipe, ["run.steps=1", "run.eval_every=0"], dataset=rows)
    with pytest.raises(llm_rl.InputError, match=r"taken for an empty cell.*finish the run with the earlier release"):
        llm_rl.train(recipe, dataset=rows)
