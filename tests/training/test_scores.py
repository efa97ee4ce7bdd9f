"""One definition of a score, from training's report to `llm-rl eval` and the model card."""

import json
import os
import statistics
from pathlib import Path

import pytest

import llm_rl
from llm_rl.cli.main import main
from llm_rl.evaluation.comparisons import UNCLEAR, paired
from llm_rl.evaluation.scores import Scores
from llm_rl.training.display import closing_report
from reward_models import MathReward, math_reward
from tests import tiny
from tests.launching import read_lines

pytestmark = pytest.mark.slow
ROWS = [{"prompt": f"item {number}", "number": number} for number in range(100)]


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture
def evaluate(llama):
    def run(rewards, **options):
        overrides = ["sampling.backend=embedded"]
        return llm_rl.evaluate(llama, dataset=ROWS, rewards=rewards, max_new_tokens=2, overrides=overrides, **options)

    return run


def scores_of(*values):
    """Each problem has one reply. An exception stands for a reward that failed."""
    rows = [{"rewards": {"a": None}, "error": ""} if v is Exception else {"rewards": {"a": v}} for v in values]
    return Scores({number: [row | {"completion": ""}] for number, row in enumerate(rows)}, "a")


def test_a_graded_reward_that_rises_is_called_better_everywhere(recipe, tmp_path):
    def graded(completions):
        return [0.05 + 0.9 * share for share in tiny.digit_share(completions)]

    result = llm_rl.train(recipe, ["run.steps=12", "data.holdout=0.3"], rewards=graded, dataset=ROWS)
    first, last = result.evaluations[0], result.evaluations[-1]
    logged = statistics.fmean(row["reward"] for row in read_lines(result.run_dir / "rollouts" / "eval-12.jsonl"))
    assert last["interval"][0] < last["score"] == pytest.approx(logged)
    assert (last["metric"], last["pass@1"], last["pass@8"], last["majority"]) == ("mean reward", None, None, None)
    assert result.comparison["verdict"] == "better"
    assert result.comparison["difference"] == pytest.approx(last["score"] - first["score"])

    held_out = sorted({row["prompt"] for row in read_lines(result.run_dir / "rollouts" / "eval-0.jsonl")})
    rows = [row for row in ROWS if row["prompt"] in held_out]
    table = str(llm_rl.evaluate(result.run_dir, dataset=rows, rewards=graded, samples=8, plot=tmp_path / "scores.svg"))
    main(["export", str(result.run_dir), str(tmp_path / "model")])
    for text in (closing_report(result), table, (tmp_path / "model" / "README.md").read_text()):
        figures = f"{first['score']:.3f}", f"{last['score']:.3f}", f"+{last['score'] - first['score']:.3f}"
        assert all(words in text for words in (*figures, "better", "main reward: graded", "mean reward"))
        assert "pass@" not in text


def test_full_marks_for_form_alone_are_no_pass(evaluate):
    def form(completions):
        return [1] * len(completions)

    def equation(completions):
        return [0] * len(completions)

    for rewards in ([form, equation], [equation, form]):
        (row,) = evaluate(rewards).results
        assert (row["main_reward"], row["score"], row["pass@1"]) == ("weighted sum", 1, None)
    assert evaluate([form, lambda completions: [None] * len(completions)]).results[0]["pass@1"] is None
    assert evaluate([form, {"function": equation, "main": True}]).results[0]["pass@1"] == 0


def test_rewards_for_different_rows_add_up_to_a_pass_rate(evaluate):
    def odd(number):
        return [1 if n % 2 else None for n in number]

    def even(number):
        return [None if n % 2 else 0 for n in number]

    assert evaluate([odd, even]).results[0]["pass@1"] == 0.5


def test_every_problem_stays_in_the_denominator(evaluate):
    def strict(number):
        return [1 if n < 45 else 0 if n < 50 else None if n < 56 else 1 / 0 for n in number]

    evaluation = evaluate(strict)
    (row,) = evaluation.results
    assert (row["pass@1"], row["problems"], row["failed"], row["unscored"]) == (0.45, 100, 44, 6)
    header, line = str(evaluation).splitlines()[1:3]
    assert (header.split()[-4:], line.split()[-2:]) == (["reward", "failed", "no", "score"], ["44", "6"])


def test_breaking_a_reward_that_is_below_zero_wins_no_comparison():
    honest, breaking = scores_of(*[-1.0, -50.0] * 20), scores_of(*[-1.0, Exception] * 20)
    assert paired(breaking, honest)["difference"] == 0
    assert scores_of(-3.0, -1.0, Exception).summary()["score"] == pytest.approx(-7 / 3)


def test_a_reward_that_was_down_for_one_side_gives_no_verdict():
    assert paired(scores_of(*[1] * 40), scores_of(*[Exception] * 40))["verdict"] == UNCLEAR


def test_a_baseline_that_a_judge_missed_gives_no_verdict_until_it_is_graded_again(recipe, monkeypatch):
    def judge(completions, trainer_state):
        calls.append(len(completions))
        is_down = os.environ["JUDGE"] == "down" and trainer_state.global_step == 0
        if is_down and calls.count(1) != 1 and calls[-1] != 16:
            raise ConnectionError  # it scores one reply of the baseline, and the first step
        return [1 + share for share in tiny.digit_share(completions)]

    monkeypatch.setattr("llm_rl.rewards.retries._PAUSES", (0, 0.001))
    monkeypatch.setenv("JUDGE", "down")
    calls = []
    first = llm_rl.train(recipe, ["optimizer.lr=0"], rewards=judge, dataset=ROWS)
    assert (first.comparison["difference"] > 1, first.comparison["verdict"]) == (True, UNCLEAR)
    monkeypatch.setenv("JUDGE", "up")
    again = llm_rl.train(recipe, ["optimizer.lr=0"], rewards=judge, dataset=ROWS)
    assert (again.comparison["difference"], again.comparison["obstacle"]) == (0, None)


def test_runs_that_were_scored_differently_get_no_verdict(recipe, tmp_path):
    def checkpoint(name, bonus, *settings):
        (tmp_path / name).mkdir()
        score = f"{bonus} + len(text) / trainer_state.max_steps"
        source = f"def share(completions, trainer_state): return [{score} for text in completions]"
        (path := tmp_path / name / "rewards.py").write_text(source)
        own = ["run.steps=1", "optimizer.lr=0", f"rewards.0.function={path}:share", f"run.dir={path.parent}/run"]
        return llm_rl.train(recipe, [*own, *settings]).checkpoint

    first = checkpoint("a", 0)
    others = (
        checkpoint("b", 0, "rewards.0.weight=2"),
        checkpoint("c", 5),
        checkpoint("d", 0, "sampling.max_new_tokens=16"),
    )
    rows = llm_rl.evaluate([first, *others], dataset=ROWS[20:50]).comparisons[:3]
    assert [row["obstacle"] for row in rows] == [
        None,
        *(f"they had different {s}" for s in ("rewards", "limits on new tokens")),
    ]
    assert {row["verdict"] for row in rows} == {UNCLEAR}


def test_a_run_is_evaluated_on_its_own_problems_by_its_own_reward(recipe, tmp_path):
    for name, numbers in {"train": range(30), "eval": range(25, 45)}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(ROWS[n] | {"answer": n}) + "\n" for n in numbers))
    settings = [
        f"data={{train: {tmp_path}/train.jsonl, eval: {tmp_path}/eval.jsonl}}",
        "rewards=[{type: math}]",
        "run.steps=1",
    ]
    result = llm_rl.train(recipe, settings, rewards=math_reward)
    assert llm_rl.evaluate(result.checkpoint).results[0]["problems"] == result.evaluations[0]["problems"] == 15
    strict = llm_rl.train(recipe, [*settings, f"run.dir={tmp_path}/strict"], rewards=MathReward("boxed"))
    with pytest.raises(llm_rl.InputError, match="passed from Python"):
        llm_rl.evaluate(strict.checkpoint)


def test_training_problems_never_pass_for_held_out(recipe):
    same = llm_rl.train(recipe, ["run.steps=1", "run.dir=" + recipe.run.dir + "2"], dataset=ROWS, eval_dataset=ROWS)
    assert closing_report(same).startswith("Training-set mean reward")

    result = llm_rl.train(recipe, ["run.steps=5"], dataset=ROWS[:20], eval_dataset=ROWS[15:40])
    assert [(row["problems"], row["held_out"]) for row in result.evaluations] == [(20, True)] * 3
    onward = llm_rl.train(
        recipe, ["run.steps=1", f"model.name={result.checkpoint}", "run.dir=" + recipe.run.dir + "3"], dataset=ROWS[90:]
    )
    for target in (result.checkpoint, onward.checkpoint):
        some, all_of_them = (llm_rl.evaluate(target, dataset=rows) for rows in (ROWS[10:50], ROWS[:20]))
        assert (some.results[0]["problems"], some.results[0]["held_out"]) == (30, True)
        assert "10 of the 40 problems" in str(some)
        assert (all_of_them.results[0]["held_out"], "not a held-out score" in str(all_of_them)) == (False, True)


@pytest.mark.parametrize(
    ("option", "name", "text"),
    [
        ("json", "results.json", json.dumps({"results": {"gsm8k": {"acc": 0.5}}})),
        ("json", "results.json", json.dumps({"results": [{"target": "a"}]})),
        ("plot", "logo.png", "a picture"),
        ("plot", "paper.pdf", "a paper"),
        ("plot", "figure.svg", "a figure"),
    ],
)
def test_only_an_earlier_evaluations_file_is_overwritten(evaluate, tmp_path, option, name, text):
    (path := Path(tmp_path, name)).write_text(text)
    with pytest.raises(llm_rl.InputError, match="holds something else"):
        evaluate(tiny.digit_share, limit=2, **{option: path})
    assert path.read_text() == text
    path.unlink()
    assert [evaluate(tiny.digit_share, limit=n, **{option: path}).results[0]["problems"] for n in (2, 3)] == [2, 3]
