"""Rewards that apply to only some sources, how rewards see a prefill, and resuming runs of earlier releases."""

import json

import pytest

import llm_rl
from llm_rl.config.recipe_files import load_recipe
from llm_rl.planning.check_report import check_recipe
from llm_rl.planning.resuming import Past, check_same_run
from llm_rl.planning.run_plan import BACKSLASHES_KEY, plan_run
from llm_rl.records import Episode, Group
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.origin import start_record
from reward_models import math_reward
from tests import tiny
from tests.data.reading import from_rows
from tests.launching import read_lines

MATHS = [{"prompt": f"sum {n}", "answer": "123456789"} for n in range(6)]
CODE = [{"prompt": f"code {n}", "tests": "t"} for n in range(2)]


def passes(completions, tests):
    return [1.0 if own else None for own in tests]


REWARDS = f"rewards=[{{type: math}}, {{type: python, function: '{__file__}:passes'}}]"


@pytest.fixture
def save(tmp_path):
    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


def scored(plan, text, position=0):
    (prompt,) = plan.renderer.tokenised([plan.train[0][position]])
    ids = [*plan.model.tokenizer.encode(text, add_special_tokens=False), tiny.EOS]
    return plan.grader.score([Group(prompt, [Episode(ids, [], "end_token")], 0)])[0]


def test_each_problem_of_a_mixture_is_scored_by_its_own_reward(recipe, save, warnings, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = f"data={{train: {save('all.jsonl', MATHS + CODE)}, eval: {save('all.jsonl', MATHS + CODE)}}}"
    settings = [data, REWARDS, "run.steps=1", "sampling.prompts_per_step=8", "evaluation.samples=1"]
    assert "main reward: math or passes" in "\n".join(check_recipe(load_recipe(recipe, settings), None, None, None))
    assert "2 of 8 rows have no usable gold answer, and are left to passes: rows 7, 8" in warnings.text
    assert "unused columns" not in warnings.text
    result = llm_rl.train(recipe, settings)
    replies = read_lines(result.run_dir / "rollouts" / "step-1.jsonl")
    assert {(row["main_reward"], *row["rewards"].values()) for row in replies} == {
        ("math", 0, None),
        ("passes", None, 1),
    }
    last = result.evaluations[-1]
    assert (last["pass@1"], last["problems"], last["unscored"], last["main_reward"]) == (0.25, 8, 0, "math or passes")
    assert result.comparison["difference"] == 0
    code_only = f"{{name: {save('c.jsonl', CODE)}, rewards: passes}}"
    rows = llm_rl.evaluate(result.checkpoint, [str(save("all.jsonl", MATHS + CODE)), code_only]).results
    assert [(row["score"], row["main_reward"]) for row in rows] == [(0.25, "math or passes"), (1, "passes")]


def test_a_source_lists_its_rewards(recipe, save):
    maths = f"{{name: {save('m.jsonl', [*MATHS, {'prompt': 'prove it', 'answer': 'proof'}])}, rewards: math}}"
    code = f"{{name: {save('c.jsonl', [row | {'answer': '1'} for row in CODE])}, rewards: [strict]}}"

    def strict(completions, tests):
        return [float(len(text) > len(own)) for text, own in zip(completions, tests, strict=True)]

    plan = plan_run(load_recipe(recipe, [f"data={{train: [{maths}, {code}]}}"]), [math_reward, strict])
    replies = [Episode([tiny.PIECES.index("1")] * count + [tiny.EOS], [], "end_token") for count in (1, 2)]
    first, second = plan.grader.score([Group(problems[0], replies, 0) for problems in plan.train])
    assert (first.scores, first.failures) == ({"math": [0, 0], "strict": [None, None]}, [None, None])
    assert second.scores == {"math": [None, None], "strict": [0, 1]}
    assert (first.is_flat("math"), second.is_flat("math"), plan.train_size) == (True, False, 8)
    assert plan.period(1, 1).rewards == {"math": {"sources": ["data.train.0"]}, "strict": {"sources": ["data.train.1"]}}
    with pytest.raises(llm_rl.InputError, match=r"lists the reward 'strict'.*math, passes"):
        plan_run(load_recipe(recipe, [f"data={{train: [{maths}, {code}]}}", REWARDS]))


def test_form_alone_keeps_no_row_and_a_math_reward_needs_some_answers(recipe):
    formed = load_recipe(recipe, ["data={}", "rewards=[{type: math}, {type: format}]"])
    assert plan_run(formed, dataset=MATHS + CODE).train_size == 6
    with pytest.raises(llm_rl.InputError, match="nothing to check: dataset has no answer column"):
        plan_run(load_recipe(recipe, ["data={}", REWARDS]), dataset=CODE)


def test_rewards_see_the_prefill_and_the_datasets_own_form(recipe):
    def own(prompts, completions):
        return [{"score": 0, "seen": pair} for pair in zip(prompts, completions, strict=True)]

    rows = [{"system": "go", "prompt": "q", "prefill": "the answer is 4", "answer": 42}]
    group = scored(plan_run(load_recipe(recipe, ["data={}"]), [math_reward, own], rows), "2")
    assert (group.scores["math"], group.notes[0]["seen"]) == ([1], ["q", "the answer is 42"])


def test_rows_that_read_as_they_did_keep_the_digest_that_stored_runs_hold():
    rows = [{"instruction": "Q?", "input": "", "context": None, "options": None, "answer": 7}]
    problems = from_rows(rows, template="{prompt}!")
    assert (problems.digest[:12], problems.extras, problems[0].keys) == ("edbe8ee2eb03", {}, (17772050051317801493,))


@pytest.fixture
def resume(recipe, save):
    """Records a run as an earlier release did, and checks it for resuming."""

    def check(rows, *settings, later=()):
        settings = [f"data={{train: {save('rows.jsonl', rows)}}}", *settings]
        plan, folder = plan_run(load_recipe(recipe, settings)), RunFolder(recipe.run.dir)
        identity = plan.identity() | {"the training data": f"digest {plan.train[0].digest[:12]}"}
        del identity[BACKSLASHES_KEY]
        folder.path.mkdir(exist_ok=True)
        folder.begin(identity, start_record(plan.model), plan.period(1, 6))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunFolder, "checkpoint_steps", lambda self: [1])
            plan = plan_run(load_recipe(recipe, [*settings, *later]), **vars(Past.of(folder)))
            check_same_run(folder, plan)
        return plan

    return check


def test_an_earlier_run_resumes_as_it_was_or_says_why_not(resume, tmp_path):
    assert resume([{"prompt": "\frac{1}{2}"}]).train[0][0].content == "\frac{1}{2}"
    with pytest.raises(llm_rl.InputError, match=r"earlier llm-rl.*with the column 'passage'.*model\.name"):
        resume([{"passage": "p", "prompt": "q"}])
    facts = [{"prompt": [{"role": "system", "content": f"{n}"}, {"role": "user", "content": "q"}]} for n in range(4)]
    assert resume(facts)
    with pytest.raises(llm_rl.InputError, match="by their system prompts"):
        resume(facts, "data.holdout=0.5")
    with pytest.raises(llm_rl.InputError, match=r"keeps rows without a gold answer.*rewards: \[math, passes\]"):
        resume(MATHS + CODE, REWARDS)
    listed = f"data.train={{name: {tmp_path}/rows.jsonl, rewards: [math, passes]}}"
    assert resume(MATHS + CODE, REWARDS, later=[listed]).train_size == 6
