import json
import os
import random
import subprocess
import sys
import zlib
from importlib import metadata

import pytest

from llm_rl import InputError, train
from llm_rl.config.recipe_files import load_recipe, shipped_recipes
from llm_rl.data.gym import generating, worker
from llm_rl.data.gym.entries import as_row
from llm_rl.planning.run_plan import plan_run
from llm_rl.records import Episode, Group
from tests.data.reading import from_source

pytest.importorskip("reasoning_gym")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def in_process(monkeypatch):
    """Saves the seconds that a worker takes to import reasoning-gym."""
    state = random.getstate()
    monkeypatch.setattr(generating, "_run_worker", lambda _, asked: list(worker.generate(**json.loads(asked))))
    yield
    random.setstate(state)


def questions(task, split="train", **options):
    problems = from_source({"name": f"reasoning-gym:{task}", "split": split, "options": options})
    return [prompt.columns["question"] for prompt in problems]


def test_rows_do_not_depend_on_the_hash_seed_and_are_kept(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    made = questions("ransom_note", size=30)
    # If this changes, runs that were started on generated rows no longer resume.
    assert zlib.crc32("".join(made).encode()) == 3022781869
    monkeypatch.setattr(generating, "_run_worker", None)
    assert questions("ransom_note", size=30) == made


def test_rows_do_not_depend_on_the_global_generator(in_process, tmp_path, monkeypatch):
    first = questions("list_functions", size=30)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)  # nor on a cache that can be written
    assert questions("list_functions", size=40)[:30] == first


def test_the_splits_share_no_question_even_where_a_task_runs_out(in_process, warnings):
    trained, held_out = (
        questions("gcd", split, max_value=6, seed=seed) for seed, split in enumerate(["train", "test"])
    )
    assert len(set(trained + held_out)) == len(trained + held_out) == 36
    assert "ran out of new train problems" in warnings.text


def test_close_seeds_give_other_problems(in_process):
    assert not set(questions("leg_counting", size=20, seed=1)) & set(questions("leg_counting", size=20, seed=2))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"name": "reasoning-gym:leg_count"}, "Set data.train to reasoning-gym:leg_counting"),
        ({"name": "reasoning-gym"}, "The tasks are: ab, acre"),
        ({"name": "reasoning-gym:codeio"}, "not offered: it runs programs"),
        ({"options": {"max_animal": 3}}, "Did you mean max_animals"),
        ({"options": {"max_animals": "many"}}, "max_animals must be a valid integer"),
        ({"options": {"min_animals": 9, "max_animals": 3}}, "rejects its options: max_animals must be"),
        ({"options": {"size": 0}}, "size of .* from 1 to"),
        ({"options": {"seed": None}}, "seed of .* whole number"),
        ({"split": "dev"}, "train or test"),
        ({"config": "easy"}, "has no configs"),
        ({"name": "arithmetic", "options": {"size": 3}}, "takes no options"),
    ],
)
def test_a_bad_source_is_explained(source, message, in_process):
    with pytest.raises(InputError, match=message):
        from_source({"name": "reasoning-gym:leg_counting"} | source)


def test_a_missing_extra_is_explained(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("not-installed"))
    with pytest.raises(InputError, match=r"pip install '\.\[reasoning-gym\]'"):
        questions("gcd")


def test_reasoning_gym_is_imported_only_by_the_worker():
    code = "import sys, llm_rl.data.problems; sys.exit('reasoning_gym' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("task", "question", "answer", "facts"),
    [
        ("basic_arithmetic", "", "3", {"expression": "7 / 2"}),
        ("decimal_arithmetic", "To 2 significant digits.\n1.0/3.0*3.0 = ?", "0.99", {}),
        ("number_filtering", "Keep all numbers larger than 8.6 in this list: ['8.6', '9']", "['8.6', '9']", {}),
        ("family_relationships", "", "mother-in-law", {}),
        ("knight_swap", "", "No", {"is_possible": False, "board": {"A1": [], "B3": []}}),
        ("countdown", "", "1 + 2", {"numbers": [1, 2], "target": 4}),
        ("string_manipulation", "", "", {}),
    ],
)
def test_a_problem_whose_own_answer_is_wrong_or_empty_is_left_out(task, question, answer, facts):
    assert as_row(task, {"question": question, "answer": answer, "metadata": facts}) is None


def test_in_a_mixture_the_default_reward_checks_each_row_in_its_own_way(in_process, llama, tmp_path):
    (file := tmp_path / "sums.csv").write_text("task,answer\nhalf of 1?,1/2\n")
    task = {"name": "reasoning-gym:countdown", "options": {"size": 1}}
    data = {"train": [str(file), task], "prompt_column": "task"}
    plan = plan_run(load_recipe({"model": {"name": llama}, "data": data, "sampling": {"max_new_tokens": 8}}))
    (plain,), (generated,) = plan.train
    assert generated.content.endswith("between <answer> and </answer>.")

    def group(prompt, *replies):
        encoded = (plan.model.tokenizer.encode(reply, add_special_tokens=False) for reply in replies)
        return Group(
            prompt,
            [Episode([*token_ids, plan.model.tokenizer.eos_token_id], [], "end_token") for token_ids in encoded],
            0,
        )

    # The tiny tokenizer has no slash or parentheses, so the puzzle is replaced by one that needs none.
    generated.columns["reasoning_gym"] = '{"task": "countdown", "numbers": [2, 3], "target": 5}'
    groups = [group(plain, "answer: 5e-1", "answer: 2"), group(generated, "answer: 5", "answer: 3 + 2")]
    assert [scored.rewards for scored in plan.grader.score(groups)] == [[1, 0], [0, 1]]


def test_the_shipped_recipe_is_five_lines_and_trains(in_process, llama, tmp_path):
    lines = shipped_recipes()["reasoning-gym"].read_text().splitlines()
    assert len([line for line in lines if not line.startswith("#")]) == 5
    smaller = ["data.train.options.size=20", "sampling={prompts_per_step: 2, group_size: 2, max_new_tokens: 4}"]
    result = train("reasoning-gym", [f"model.name={llama}", *smaller, f"run={{dir: {tmp_path / 'run'}, steps: 2}}"])
    assert len(result.metrics) == len(result.evaluations) == 2
