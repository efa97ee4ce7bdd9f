"""What the digest of a reward must not take from the bytecode, and rewards in processes that are not forked."""

from pathlib import Path

import pytest

import llm_rl
from llm_rl.rewards.code_digest import code_digest
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import describe_changes
from reward_models.functions import load_function

SOURCE = """
def score(completions, bonus):
    class Local:
        limit = 3
    total = bonus; count = total
    for text in completions:
        if text[:200] == "yes":
            total += max(count, bonus, Local.limit)
            count = 0.5
    return total, text[:1], text[:2], text[:1]
"""


def function_of(source):
    exec(source, namespace := {"__name__": "mine"})
    return namespace["score"]


@pytest.mark.parametrize(
    ("old", "new", "is_noticed"),
    [
        (":200", ":300", True),
        (":200", "200:", True),
        ("[:2], text[:1]", "[:2], text[:2]", True),
        ("max", "min", True),
        ("count = total", "count = bonus", True),
        ("            count = 0.5", "        count = 0.5", True),
        ("bonus):", 'bonus):\n    "A new docstring."', False),
        ("def score", "\n\ndef score", False),
        ("; ", "\n    ", False),
        ("count, bonus", "count,\nbonus", False),
        ("count", "number", False),
    ],
)
def test_only_an_edit_that_can_change_a_score_is_noticed(old, new, is_noticed):
    before, after = (code_digest(function_of(text)) for text in (SOURCE, SOURCE.replace(old, new)))
    assert (before != after) == is_noticed


@pytest.mark.parametrize(
    "change", ["cache[text] = 1", "cache[text] = text", "cache[text + text] = text", "x = text; cache.update(a=x)"]
)
def test_a_default_that_serves_as_a_cache_is_state_and_its_neighbour_is_not(change):
    source = f"def score(text='a', cache={{}}):\n    {change}"
    (used := function_of(source))()
    assert (
        code_digest(used) == code_digest(function_of(source)) != code_digest(function_of(source.replace("'a'", "'b'")))
    )


def test_a_digest_from_another_python_is_no_change(recipe):
    folder = RunFolder(llm_rl.train(recipe, ["run.steps=1"]).run_dir)
    ((key, digest),) = (pair for pair in folder.history()[0].digests.items() if pair[0].startswith("the code of"))
    records = [path for path in Path(recipe.run.dir).glob("*.json*") if key in path.read_text()]
    assert records
    for path in records:
        path.write_text(
            path.read_text().replace(key, "the code of digit_share (cpython-311)").replace(digest, "0" * 12)
        )
    assert len(llm_rl.train(recipe, ["run.steps=2"]).metrics) == 2
    assert describe_changes(folder.history()) == ["From step 2: run.steps changed from 1 to 2"]
    assert folder.history()[-1].digests[key] == digest


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.parametrize("name", ["pooled_{}.py", "colorsys.py", "two.dots.py"])
def test_a_worker_that_is_not_forked_finds_a_reward_file(tmp_path, name, method):
    (path := tmp_path / name.format(method)).write_text(
        "import multiprocessing\n"
        "def one(text): return text, __file__\n"
        "def score(completions):\n"
        f"    with multiprocessing.get_context('{method}').Pool(1) as pool:\n"
        "        return pool.map_async(one, completions).get(60)\n"
    )
    for _ in range(2):  # as for two rewards of one file
        assert load_function(f"{path}:score")(["a"]) == [("a", str(path))]
