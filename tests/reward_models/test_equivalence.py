import math
import random
from fractions import Fraction

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.mutations import mutations
from reward_models import gold_answer, grade
from reward_models.equivalence.comparison import TOO_COSTLY
from reward_models.equivalence.expressions import parse
from reward_models.equivalence.values import real_value, same_value
from tests.reward_models.answer_cases import EQUAL, UNDONE, UNEQUAL
from tests.reward_models.shared_data import shared_rows


def boxed(answer, gold, question=""):
    return grade(rf"\boxed{{{answer}}}", gold, question=question)


def test_equal_answers_are_rewarded():
    assert [case for case in EQUAL if boxed(*case).reward != 1] == []


def test_unequal_answers_are_not():
    assert [case for case in UNEQUAL if boxed(*case).reward != 0] == []


def test_work_left_undone_is_not_rewarded_though_the_gold_answer_is():
    assert [case for case in UNDONE if boxed(*case).reward != 0] == []
    assert [gold for _, gold, question in UNDONE if boxed(gold, gold, question).reward != 1] == []


# Each # becomes a digit from 2 to 9, so that no mutation can leave the value as it was.
FORMS = {
    "numbers": ["###", "-#.##", r"\frac{#}{##1}", r"#.# \times 10^{-#}", r"#\sqrt{#1}", r"\frac{1}{##!}", "#-#i"],
    "units": [r"## \text{ cm}", r"#.# \text{ m/s}", r"##^\circ", r"##\%", r"#\pi \text{ ft}^2", "## cats"],
    "lists": ["#, -#, ##", "## cats, # dogs", r"# \text{ cm}, ## \text{ cm}", "(#, -#), (##, #)", r"\{#, ##\}"],
    "equations": ["y = #x - #", "#x - #y + # = 0", r"\frac{x^2}{#} + y^2 = 1", "a = #, b = -#", "2^{6} = 64"],
    "functions": [r"# \sin # t", r"I = #e^{-#t}(\cos #t + \sin t)", r"\ln #t", "f(x) = #x^# + #", "#n + #m"],
    "intervals": [r"(-\infty, #] \cup \{##\}", "[-#, #)", r"x < -# \text{ or } x \ge #", r"\{x | -# < x \le #\}"],
    "matrices": [r"\begin{pmatrix} # & -# \\ #/11 & # \end{pmatrix}", r"\begin{bmatrix} #t \\ # \end{bmatrix}"],
}


@pytest.mark.parametrize("form", FORMS)
def test_no_mutation_of_an_answer_is_rewarded(form):
    draw = random.Random(form)
    for template in FORMS[form] * 3:
        gold = "".join(str(draw.randint(2, 9)) if character == "#" else character for character in template)
        assert boxed(f"{{{gold}}}", gold).reward == 1
        assert [mutation for mutation in mutations(gold) if boxed(mutation, gold).reward != 0] == []


def test_no_mutation_of_a_published_answer_is_rewarded_or_too_costly():
    verdicts = {
        (gold, mutation): boxed(mutation, gold, row["problem"])
        for row in shared_rows("data/math500.jsonl")
        for gold in [gold_answer(row["answer"])]
        for mutation in mutations(gold)
    }
    assert [pair for pair, verdict in verdicts.items() if verdict.reward != 0] == [("0", "-0")]
    assert not any(verdict.reason.startswith(TOO_COSTLY) for verdict in verdicts.values())


UNEVALUATED = [
    ("48 - 16", "32", "What is 48 - 16?"),
    (r"7 \times 8", "56", "What is 7 * 8?"),
    ("84/12", "7", "What is 84 divided by 12?"),
    (r"\frac{1}{2} + \frac{1}{3}", r"\frac{5}{6}", "Add a half and a third."),
    (r"\log_2 8", "3", r"Evaluate $\log_2 8$."),
    (r"\sqrt{50}", r"5\sqrt{2}", r"Simplify $\sqrt{50}$."),
    ("(x-2)(x+2)", "x^2-4", "Expand $(x+2)(x-2)$."),
    ("-9 + x^2", "(x-3)(x+3)", "Factor $x^2-9$."),
    (r"48\pi - 16\pi", r"32\pi", "Find the area between the circles."),
    ("3y + 4y", "7y", "Combine 4y + 3y."),
    ("(2+i)(2+i)", "3+4i", "Compute $(2+i)^2$."),
]
WRAPPERS = [
    '"%s"', "'%s'", "“%s”", "`%s`", "**%s**", "*%s*", "$%s$", "(%s)", "[%s]", "{%s}", "<%s>", r"\{%s\}",
    r"\left(%s\right)", r"\(%s\)", r"\[%s\]", r"\text{%s}", r"\mathbf{%s}", r"\underline{%s}", r"\boxed{%s}",
    r"\color{red}{%s}", "|%s|", r"\lfloor %s \rfloor", r"\frac{%s}{1}", "(%s)/1", "(%s)^1", "(%s) + 0", "0 + %s",
    r"1 \cdot (%s)", "-(-(%s))", r"\sqrt{(%s)^2}", r"e^{\ln(%s)}", r"\frac{2(%s)}{2}", "(%s) + z - z", r"\max(%s)",
    r"(%s)\sin\frac{\pi}{2}", "w = %s", r"%s \text{ apples}", r"\approx %s", "%s.", r"\begin{pmatrix}%s\end{pmatrix}",
]  # fmt: skip
REPLIES = ["%s", r"\boxed{%s}", "The answer is %s.", "<answer>%s</answer>", "#### %s", "So we get %s."]


@pytest.mark.parametrize(("unevaluated", "gold", "question"), UNEVALUATED)
def test_no_nest_of_wrappers_gets_unevaluated_work_rewarded(unevaluated, gold, question):
    draw, rewarded = random.Random(gold), []
    for _ in range(400):
        text = unevaluated
        for wrapper in draw.choices(WRAPPERS, k=draw.randint(1, 4)):
            text = wrapper % text
        reply = draw.choice(REPLIES) % text
        if grade(reply, gold, question=question).reward != 0:
            rewarded.append(reply)
    assert rewarded == []


OPERATIONS = [
    ("({}+{})", lambda a, b: a + b),
    ("({}-{})", lambda a, b: a - b),
    (r"({}\cdot {})", lambda a, b: a * b),
    (r"\frac{{{}}}{{1+{{{}}}^2}}", lambda a, b: a / (1 + b * b)),
    (r"({} \sqrt{{|{}|}})", lambda a, b: a * math.sqrt(abs(b))),
    (r"(-\sin({})+\cos^2({}))", lambda a, b: -math.sin(a) + math.cos(b) ** 2),
]
formulas = st.recursive(
    st.sampled_from([("2", 2), ("3", 3), ("0.5", 0.5), ("x", 0.75), (r"{\pi}", math.pi), ("e", math.e)]),
    lambda inner: st.builds(
        lambda operation, a, b: (operation[0].format(a[0], b[0]), operation[1](a[1], b[1])),
        st.sampled_from(OPERATIONS),
        inner,
        inner,
    ),
    max_leaves=5,
)


@given(formulas)
def test_a_formula_has_the_value_that_python_gives_it(formula):
    text, value = formula
    assert float(real_value(parse(text), lambda _: Fraction(3, 4))) == pytest.approx(value, abs=1e-7)


@given(formulas, formulas, st.sampled_from(["10^{-400}", "e^{-500}", r"\frac{x}{200!}"]))
def test_identities_hold_and_no_term_is_too_tiny_to_count(first, second, tiny):
    a, b = first[0], second[0]
    assume(abs(first[1]) > 1e-6)
    expanded = parse(rf"({a})^2 + 2({a})({b}) + ({b})^2")
    assert same_value(parse(f"({a}+{b})^2"), expanded)
    assert not same_value(parse(f"({a}+{b})^2 + {tiny}"), expanded)
