import importlib
import re
from functools import partial
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch

from llm_rl import InputError
from llm_rl.config.recipe_files import load_recipe
from llm_rl.rewards.building import build_rewards
from llm_rl.rewards.roles import main_reward
from reward_models import RewardError
from tests import tiny

DIGITS = {"type": "python", "function": "tests.tiny:digit_share"}
OTHER = {"type": "python", "function": "tests.tiny:soft_clip"}


def built(rewards):
    return build_rewards(load_recipe({"model": {"name": "a"}, "rewards": list(rewards)}).rewards, 10)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([DIGITS, {"type": "math"}, {"type": "format"}], "math"),
        ([DIGITS | {"main": True}, {"type": "math"}], "digit_share"),
        ([DIGITS, {"type": "string_check"}], "string_check"),
        ([DIGITS, {"type": "format"}, {"type": "length"}], "digit_share"),
        ([DIGITS, OTHER], "weighted sum"),
        ([{"type": "format"}, {"type": "length"}], "weighted sum"),
        ([{"type": "format"}], "format"),
        ([DIGITS | {"weight": -1}], "weighted sum"),
    ],
)
def test_the_order_never_decides_the_main_reward(rewards, expected):
    assert {main_reward([reward.role for reward in built(order)]) for order in permutations(rewards)} == {expected}


def test_a_function_passed_from_python_can_be_weighted_and_marked():
    rewards = build_rewards([tiny.soft_clip, {"function": tiny.digit_share, "weight": 2, "main": True}], 10)
    assert (main_reward([reward.role for reward in rewards]), rewards[1].weight) == ("digit_share", 2)
    for bad in (["math"], [{"function": len, "mian": True}], [{"function": len, "main": True}] * 2):
        with pytest.raises(InputError):
            build_rewards(bad, 10)


def test_importing_a_reward_changes_nothing_and_cannot_end_the_program(tmp_path):
    (path := tmp_path / "mine.py").write_text("import torch\ntorch.set_grad_enabled(False)\nscore = len\n")
    built([{"type": "python", "function": f"{path}:score"}])
    assert torch.is_grad_enabled()
    path.write_text("raise SystemExit(0)")
    with pytest.raises(RewardError, match="SystemExit"):
        built([{"type": "python", "function": f"{path}:score"}])


def test_a_reward_file_can_use_a_process_pool_and_hides_no_library(tmp_path):
    (path := tmp_path / "wave.py").write_text(
        "import concurrent.futures\n"
        "def one(text): return len(text)\n"
        "def score(completions):\n"
        "    with concurrent.futures.ProcessPoolExecutor(1) as pool: return list(pool.map(one, completions))\n"
    )
    assert [reward.function(["ab"]) for reward in built([{"type": "python", "function": f"{path}:score"}] * 2)] == [
        [2]
    ] * 2
    assert importlib.import_module("wave").Wave_read


SOURCE = """
import dataclasses, functools, re, tempfile
WORK = tempfile.gettempdir() if "hint" == "hint" else "/"
WORDS, PATTERN = {"yes": 1}, re.compile("a+")
@functools.cache
def helper(text): return len(text) > 3
@dataclasses.dataclass
class Judge:
    scale: int
    limit = 5
    def rate(self, text): return self.scale * self.limit
judge = Judge(7)
def unrelated(): return 100
def score(completions, bonus=0.25):
    "A docstring."
    print(WORK)
    return [helper(c) + WORDS.get(c, 0) + bool(PATTERN.match(c)) + judge.rate(c) + bonus for c in completions]
"""


@pytest.mark.parametrize(
    ("old", "new", "is_noticed"),
    [
        *(
            (*edit, True)
            for edit in [(": 1", ": 9"), ("a+", "b+"), (">", "<"), ("= 5", "= 6"), ("7", "8"), ("25", "5")]
        ),
        ("* self", "+ self", True),
        ("100", "200", False),
        ("A docstring", "Another", False),
        ('== "hint"', '!= "hint"', False),
        ("def score", "\n# a comment\ndef score", False),
    ],
)
def test_an_edit_of_a_rewards_code_is_noticed(tmp_path, old, new, is_noticed):
    digests = set()
    for text in (SOURCE, SOURCE.replace(old, new)):
        (path := tmp_path / f"version_{len(digests)}.py").write_text(text)
        digests.add(built([{"type": "python", "function": f"{path}:score"}])[0].code)
    assert len(digests) == 1 + is_noticed


def test_a_functions_settings_count_and_its_state_does_not():
    def make(most):
        limit = SimpleNamespace(most=most)
        calls, seen, cache = 0, [], {}

        def short(completions, pattern=""):
            nonlocal calls
            calls += 1
            seen.extend(completions)
            cache[completions[0]] = limit
            return [len(re.sub(pattern, "", text)) < limit.most for text in completions]

        return short

    def code(function):
        return build_rewards([function], 10)[0].code

    (used := make(3))(["a"])
    assert code(used) == code(make(3)) != code(make(4))
    assert code(partial(used, pattern=["a"])) != code(partial(used, pattern=["b"]))
