"""The check of `sampling.stop` in a whole run, which the tests of every back end share."""

import llm_rl
from tests.launching import read_lines

STOP = ["7", "k", "ab", "W", "+-"]  # more than the four that a vLLM server allows by default
STOP_SETTING = f"sampling.stop={STOP}"


def assert_stopped_at_the_strings(rows):
    """Takes rows of a rollout log. Each token of the tiny tokenizer is one character."""
    assert {row["stop_reason"] for row in rows} == {"stop_string", "end_token", "length"}
    for row in rows:
        assert row["completion"].endswith(tuple(STOP)) == (row["stop_reason"] == "stop_string")
        assert not any(string in row["completion"][:-1] for string in STOP)
        assert row["truncated"] == (row["stop_reason"] == "length")


def sees_a_stop_string(completions):
    return [float(text.endswith(tuple(STOP))) for text in completions]


def train_and_check_stop_strings(recipe, settings):
    """Returns the result of the run."""
    settings = [*settings, STOP_SETTING, "run.steps=2", "sampling.group_size=16", "evaluation.samples=32"]
    result = llm_rl.train(recipe, [*settings, "optimizer.lr=1e-5"], rewards=sees_a_stop_string)
    for names in (("step-1", "step-2"), ("eval-0", "eval-2")):
        rows = [row for name in names for row in read_lines(result.run_dir / "rollouts" / f"{name}.jsonl")]
        assert_stopped_at_the_strings(rows)
        assert all(row["reward"] == (row["stop_reason"] == "stop_string") for row in rows)
    assert max(row["sampler_gap"] for row in result.metrics) < 1e-3
    return result
