"""Reads the evaluations that a run made during training."""

from collections.abc import Sequence

from llm_rl.evaluation.comparisons import paired
from llm_rl.evaluation.scores import PASS_RATE, Scores
from llm_rl.records import Row
from llm_rl.rewards.recorded_roles import main_reward_among
from llm_rl.runs.folder import RunFolder


class EvaluationLog:
    """A run's eval.jsonl and the replies behind it. All its rows were measured with the same settings."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def rows(self) -> list[Row]:
        """Returns a row of scores for each evaluation, in the order of their steps."""
        return [self.in_todays_form(row) for row in self._folder.read("eval")]

    def replies(self, step: int) -> list[Row]:
        """Returns the logged replies of the evaluation at this step."""
        return self._folder.read(f"rollouts/eval-{step}")

    def comparison(self, step: int | None = None) -> Row | None:
        """Compares a step, by default the last evaluated, with the starting model. Returns None if one is missing."""
        rows = {row["step"]: row for row in self._folder.read("eval")}
        step = max(rows, default=0) if step is None else step
        if not (step and {0, step} <= rows.keys() and (start := self.replies(0)) and (end := self.replies(step))):
            return None
        main = self.in_todays_form(rows[step])["main_reward"]
        return {"step": step} | paired(Scores.of(end, main), Scores.of(start, main))

    def best(self) -> Row | None:
        """Returns the row of the saved checkpoint with the highest score. In a tie, the earliest wins."""
        saved = set(self._folder.checkpoint_steps())
        return best_of([row for row in self.rows() if row["step"] in saved])

    def in_todays_form(self, row: Row) -> Row:
        """Returns a row of eval.jsonl with today's keys.

        Format 1 kept only a pass rate, which it defined differently, so its rows are scored again from their replies.
        """
        if "score" in row:
            return row
        if not (replies := self.replies(row["step"])):
            unknown = {"metric": PASS_RATE, "failed": 0, "unscored": 0, "held_out": True}
            return row | unknown | {"score": row["pass@1"] or 0.0, "interval": row["interval"] or [0.0, 1.0]}
        main = main_reward_among(replies[0]["rewards"], self._folder.history()[0].rewards)
        return row | Scores.of(replies, main).summary() | {"held_out": True}


def best_of(rows: Sequence[Row]) -> Row | None:
    """Returns the first row with the highest score, ignoring evaluations in which no reply was scored."""
    scored = (row for row in rows if row.get(f"reward/{row['main_reward']}", row["reward"]) is not None)
    return max(scored, key=lambda row: row["score"], default=None)
