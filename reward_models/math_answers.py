"""The math reward: 1 where a reply's one final answer equals the gold answer, else 0."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reward_models.equivalence.comparison import TOO_COSTLY, mismatch
from reward_models.extraction import Format, extract_answer
from reward_models.functions import RewardError, text_of
from reward_models.gold import GOLD_COLUMNS, gold_answer

_MAX_QUESTION_CHARACTERS = 4000


@dataclass(frozen=True, slots=True)
class Verdict:
    """The result of grading one reply: its reward, the answer that was found in it, and the reason."""

    reward: float | None
    """None where the gold answer is unusable."""
    extracted: str | None
    reason: str


def grade(
    reply: str, answer: Any, truncated: bool = False, format: Format | None = None, question: str = ""
) -> Verdict:
    """Returns the verdict on one reply, given a dataset's `answer` or worked solution.

    `truncated` says that the reply was cut off. With `format`, an answer given in any other way earns nothing. The
    `question` supplies the options of a multiple choice, and says what work is asked for.
    """
    question = (question or "")[-_MAX_QUESTION_CHARACTERS:]
    found, gold = extract_answer(reply, truncated, format, question), gold_answer(answer)
    extracted = ", ".join(found.parts) or None
    if gold is None:
        return Verdict(None, extracted, "unusable gold answer")
    if not found.parts:
        return Verdict(0.0, None, found.source)
    objection = mismatch(found.parts, gold, question)
    return Verdict(float(objection is None), extracted, f"{objection or 'correct'} ({found.source})")


class MathReward:
    """A reward function in TRL's convention. With `format`, an answer given in any other way earns nothing."""

    def __init__(self, format: Format | None = None) -> None:
        self.__name__, self.format = "math", format

    def __call__(
        self,
        completions: Sequence[Any],
        prompts: Sequence[Any] | None = None,
        truncated: Sequence[bool] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        named = {name.lower(): values for name, values in columns.items()}
        if "reward_model" in named:
            named["reward_model.ground_truth"] = [entry["ground_truth"] for entry in named["reward_model"]]
        answers = next((named[name] for name in GOLD_COLUMNS if name in named), None)
        if answers is None:
            raise RewardError(f"The math reward needs one of these columns: {', '.join(GOLD_COLUMNS)}.")
        count = len(completions)
        rows = zip(completions, answers, truncated or [False] * count, prompts or [""] * count, strict=True)
        verdicts = [grade(text_of(reply), gold, cut, self.format, text_of(prompt)) for reply, gold, cut, prompt in rows]
        if log_extra:
            log_extra("extracted", [verdict.extracted for verdict in verdicts])
            log_extra("reason", [verdict.reason for verdict in verdicts])
        if log_metric and verdicts:
            log_metric("grader_timeouts", sum(verdict.reason.startswith(TOO_COSTLY) for verdict in verdicts) / count)
        return [verdict.reward for verdict in verdicts]


math_reward = MathReward()
