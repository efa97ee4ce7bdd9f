"""The source of training prompts, and `data.order`."""

import pytest

import llm_rl
from llm_rl.config.recipe_files import load_recipe
from llm_rl.planning.run_plan import plan_run
from llm_rl.runs.checkpoints import Progress
from tests.run_folders import prompts_by_step

ALL_ROWS = ["data.holdout=null", "run.eval_every=0"]


@pytest.mark.parametrize("order", ["shuffled", "file"])
def test_a_resumed_source_takes_the_unfinished_prompts_first_and_then_goes_on(recipe, order):
    plan = plan_run(load_recipe(recipe, [f"data.order={order}"]))
    source = plan.prompt_source()
    taken = source.take(15)
    unfinished = [taken[14], taken[2], taken[9]]
    resumed = plan.prompt_source(Progress(**source.state_dict(unfinished)))
    assert resumed.take(1) == unfinished[:1]
    assert resumed.state_dict(unfinished[:1]) == {"prompts_seen": 15, "unfinished": [14, 2, 9]}
    upcoming, later = resumed.peek(), source.take(4)
    assert resumed.take(6) == unfinished[1:] + later
    assert upcoming == later[0].prompt


def test_a_prompt_has_one_id_in_every_pass_and_order(recipe, tmp_path):
    (tmp_path / "more.jsonl").write_text('{"prompt": "first"}\n{"prompt": "second"}\n')
    mixture = [*ALL_ROWS, f"data.train=[{tmp_path / 'more.jsonl'}, {tmp_path / 'data.jsonl'}]"]
    expected = set(enumerate(["first", "second", *(f"item {number}" for number in range(14))]))
    for order in ("shuffled", "file"):
        source = plan_run(load_recipe(recipe, [*mixture, f"data.order={order}"])).prompt_source()
        assert {(taken.prompt.id, taken.prompt.content) for taken in source.take(32)} == expected


def test_file_order_holds_across_passes_and_a_resume(recipe):
    llm_rl.train(recipe, [*ALL_ROWS, "data.order=file", "run.steps=2"])
    result = llm_rl.train(recipe, [*ALL_ROWS, "data.order=file", "run.steps=4"])
    used = [prompt for prompts in prompts_by_step(result) for prompt in prompts]
    assert used == [f"item {number % 14}" for number in range(16)]
    with pytest.raises(llm_rl.InputError, match=r"data\.order was 'file' and is now 'shuffled'"):
        llm_rl.train(recipe, ALL_ROWS)
