import json
import random

import pytest

from reward_models import MathReward, ReasoningGymReward, RewardError
from reward_models.gym.tasks import REFUSED, TASKS
from tests.gym import trials
from tests.gym.trials import score, tagged


def row_of(task, answer="", **facts):
    return {"question": "?", "answer": answer, "reasoning_gym": json.dumps({"task": task, "answer": answer, **facts})}


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_every_task_of_the_installed_gym_is_offered_or_refused():
    factory = pytest.importorskip("reasoning_gym.factory")
    assert sorted([*TASKS, *REFUSED]) == sorted(factory.DATASETS)


@pytest.mark.parametrize("task", TASKS)
def test_only_a_right_answer_pays_and_no_reply_is_compiled(task):
    pytest.importorskip("reasoning_gym")
    row, other = trials.rows_of(task, 2)
    assert {score(reply, row) for reply in trials.right_replies(row)} == {1}
    near_misses = trials.near_misses(row, [other], random.Random(0), 8)
    with trials.compiled_code() as compiled:
        assert [reply for reply in trials.wrong_replies(row) if score(reply, row) != 0] == []
        paid = [answer for answer in near_misses if score(tagged(answer), row) != 0]
    assert compiled == []
    assert [answer for answer in paid if not trials.is_another_solution(task, answer, row)] == []


def test_the_watch_on_compiled_code_sees_an_eval():
    with trials.compiled_code() as compiled:
        eval("1 + " + "1")
    assert compiled


QUEENS = [list("____")] * 4
LOCK = [
    {"name": "A", "type": "add", "value": 1, "active_state": "any"},
    {"name": "B", "type": "add", "value": 2, "active_state": "any"},
    {"name": "C", "type": "add", "value": 3, "active_state": "green"},
]
HANOI = "Move disk {} from Peg {} to Peg {}\n"


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (row_of("gcd", "292"), ["292.0", "$292$", "2.92e2"], ["1292", "292 or 3", "146*2", "584/2", "2 92", "-292"]),
        (row_of("leg_counting", "1200"), ["1,200 legs"], ["1200 dozen", "12,00"]),
        (row_of("game_of_life_halting", "True"), ["true"], ["False", "True False"]),
        (row_of("number_sorting", "['1.5', '2']"), ["[1.5, 2.0]"], ["['1.4', '2']", "['2', '1.5']", "[1.5]"]),
        (row_of("power_function", "12345.678"), ["1.23e+4", "12300", "12346"], ["1.24e4", "1.2e4", "1.230e4", "12340"]),
        (row_of("coin_flip", "0.3125", rational={"numerator": 10, "denominator": 32}), ["10/32"], ["0.31251", "0.3"]),
        (row_of("fraction_simplification", r"$\dfrac{2}{3}$"), ["2/3", r"\frac{2}{3}"], ["4/6", "0.67"]),
        (row_of("complex_arithmetic", "3.0 - 1.0i"), ["3-i", "3 - 1j"], ["3+i", "3", "(4-i)-1", "3 1i"]),
        (row_of("prime_factorization", factors=[2, 2, 3]), ["3 x 2 x 2"], ["4 x 3", "12", "1 x 2 x 2 x 3"]),
        (
            row_of("polynomial_multiplication", "x**2 + 2*x + 1"),
            ["1 + 2x + x^{2}"],
            ["(x + 1)**2", "x*x + 2*x + 1", "x**2 + x + x + 1", "x**2 + 2*x + 1 +", "x**2 + 2*y + 1"],
        ),
        (row_of("simple_integration", "3*x**2/2 + C"), ["(3/2)*x**2", "1.5x^2 + 7"], ["3*x**2/2 + x", "3*x**2/0"]),
        (
            row_of("puzzle24", numbers=[9, 9, 3, 8]),
            ["8*3 + 9 - 9", r"(9 \div 9) \times 3 \times 8"],
            ["24", "8*3", "6*4*1*1", "8*3*9//9", "8*3*(9**9)", "8*3/(9-9)", "8*3 + 9 - 9 = 24", "8*3 + 9 - 9)"],
        ),
        (row_of("puzzle24", numbers=[8, 3, 1, 2]), ["8*3*(2-1)"], ["8*3 + 1/2"]),
        (row_of("countdown", numbers=[3, 3, 8, 8], target=24), ["8/(3 - 8/3)"], ["3*8", "3.3*8.8", "3*8 # 3 8"]),
        (
            row_of("cryptarithm", words_letters=["A", "B"], result_letters="C", allow_leading_zero=False),
            ["A=1,B=2,C=3", "C = 9, A = 4, B = 5"],
            ["A=1,B=1,C=2", "A=1,B=2,C=4,C=3", "A=1,B=2", "A=10,B=2,C=12"],
        ),
        (
            row_of("graph_color", puzzle={"vertices": [0, 1], "edges": [[0, 1]], "color_options": [1, 2]}),
            ['{"0": 2, "1": 1}'],
            ['{"0": 1, "1": 1}', '{"0": 1, "1": 3}', '{"0": 1}', '{"0": 1, "1": 1, "1": 2}', '{"0": true, "1": 2}'],
        ),
        (
            row_of("n_queens", puzzle=QUEENS),
            ["_ Q _ _\n_ _ _ Q\nQ _ _ _\n_ _ Q _", "_ _ Q _\nQ _ _ _\n_ _ _ Q\n_ Q _ _"],
            ["Q _ _ _\n_ Q _ _\n_ _ Q _\n_ _ _ Q", "_ _ _ _\n" * 4],
        ),
        (
            row_of("mini_sudoku", puzzle=[[1, 0, 0, 0]] + [[0] * 4] * 3),
            ["1 2 3 4\n3 4 1 2\n2 1 4 3\n4 3 2 1", "[[1,2,4,3],[4,3,1,2],[2,1,3,4],[3,4,2,1]]"],
            ["1 2 3 4\n2 3 4 1\n3 4 1 2\n4 1 2 3", "2 1 3 4\n3 4 2 1\n1 2 4 3\n4 3 1 2"],
        ),
        (row_of("futoshiki", puzzle=[[0, 0]] * 2, constraints=[[0, 0, 0, 1, "<"]]), ["1 2\n2 1"], ["2 < 1\n1 2"]),
        (row_of("game_of_life", "[[0,1],[1,0]]"), ["0 1\n1 0"], ["[[0,1,1],[1,0]]", "0 1 1 0", "[[0,1],[1,0],[0,0]]"]),
        (
            row_of("shortest_path", "right down", matrix=[["*", "O"], ["O", "#"]]),
            ["down right"],
            ["down up down right", "infeasible", "down"],
        ),
        (
            row_of("quantum_lock", buttons=LOCK, initial_value=0, initial_state="red", target_value=4,
                   solution_path=["B", "B"]),
            ["A → C"],
            ["C → A", "A → A → B", "A → D"],
        ),
        (
            row_of("tower_of_hanoi", num_disks=2, num_pegs=3, start_peg=1, target_peg=3),
            [(HANOI * 3).format(1, 1, 2, 2, 1, 3, 1, 2, 3)],
            [(HANOI * 2).format(1, 1, 3, 2, 1, 3), (HANOI * 2).format(2, 1, 3, 1, 1, 3)],
        ),
        (row_of("sokoban", gamestr="+ + + + + +\n+ * @ X - +\n+ + + + + +"), ["R", "R L"], ["RR", "LR", "L", "R?"]),
        (row_of("palindrome_generation", letters=list("aabb")), ["abba", "baab"], ["aa", "abab"]),
        (row_of("group_anagrams", '[["ab", "ba"], ["c"]]'), ['[["c"], ["ba", "ab"]]'], ['[["ab", "ba", "c"]]']),
        (
            row_of("knights_knaves", "Al is a knight, and Bo is a knave."),
            ["Bo is a knave and Al is a knight"],
            ["Al is a knight", "Al is a knave, Al is a knight, Bo is a knave"],
        ),
    ],
    ids=lambda value: json.loads(value["reasoning_gym"])["task"] if isinstance(value, dict) else "",
)  # fmt: skip
def test_other_right_answers_pay_and_close_wrong_ones_do_not(row, right, wrong):
    assert [answer for answer in right + wrong if score(tagged(answer), row)] == right


@pytest.mark.parametrize(
    ("reply", "truncated", "expected"),
    [
        ("So there are 12 legs.", False, 1),
        ("#### 12", False, 1),
        ("12", False, 1),
        (r"So \boxed{12}. <answer>12.0</answer>", False, 1),
        ("<answer>12</answer> That is because", True, 1),
        ("The answer is 12", True, 0),
        ("<answer>12</answer> No: <answer>1", True, 0),
        ("<answer>7</answer> Wait, it is <answer>12</answer>", False, 0),
        ("Either 7 or <answer>12</answer>", False, 0),
        ("It is 12 or 13.", False, 0),
        ("12**12", False, 0),
        ("<answer>12</answer></think>I give up.", False, 0),
    ],
)
def test_where_an_answer_is_found(reply, truncated, expected):
    assert score(reply, row_of("leg_counting", "12"), truncated) == expected


def test_a_format_refuses_the_others():
    replies, column = [r"\boxed{7}", tagged(7), "Answer: 7", "7"], [row_of("gcd", "7")["reasoning_gym"]] * 4
    assert ReasoningGymReward("tags")(replies, reasoning_gym=column) == [0, 1, 0, 0]
    assert ReasoningGymReward("line")(replies, reasoning_gym=column) == [0, 0, 1, 0]


def test_other_rows_get_none_or_the_other_reward():
    notes = {}
    columns = {"reasoning_gym": [None, row_of("gcd", "7")["reasoning_gym"]], "answer": ["3", "7"]}
    replies = [r"\boxed{3}", tagged(8)]
    assert ReasoningGymReward()(replies, **columns) == [None, 0]
    assert ReasoningGymReward(otherwise=MathReward())(replies, log_extra=notes.__setitem__, **columns) == [1, 0]
    assert notes["extracted"] == ["3", "8"]


@pytest.mark.parametrize("value", ["yes", '{"task": "codeio"}', 3])
def test_a_column_of_the_same_name_is_refused(value):
    with pytest.raises(RewardError, match="kept for generated tasks"):
        ReasoningGymReward()(["1"], reasoning_gym=[value])
