"""Turning scored groups into rows of the metrics log and the rollout log."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from llm_rl.records import Row, ScoredGroup


def mean(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the values that are not None, or None if there are none."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def batch_summary(groups: Sequence[ScoredGroup]) -> Row:
    """Returns the reward and length metrics that training steps and evaluations share."""
    completions = [completion for scored in groups for completion in scored.group.episodes]
    tokens = sum(len(completion.drawn_ids) for completion in completions)
    logged = [metrics for scored in groups for metrics in scored.metrics]
    names = dict.fromkeys(name for metrics in logged for name in metrics)
    return {
        "reward": mean(reward for scored in groups for reward in scored.rewards),
        **{f"reward/{name}": mean(s for scored in groups for s in scored.scores[name]) for name in groups[0].scores},
        "reward_errors": mean(failure is not None for scored in groups for failure in scored.failures),
        **{f"logged/{name}": mean(metrics.get(name) for metrics in logged) for name in names},
        "truncated": mean(completion.truncated for completion in completions),
        "completion_tokens": tokens,
        "mean_length": tokens / len(completions),
    }


def training_summary(groups: Sequence[ScoredGroup]) -> Row:
    """Returns `batch_summary`, plus the metrics that only training steps have."""
    surprises = (-logprob for scored in groups for c in scored.group.episodes for logprob in c.logprobs)
    flat = mean(scored.is_flat() for scored in groups)
    left_out = mean(is_out for scored in groups for is_out in scored.left_out)
    summary = batch_summary(groups)
    silent = [name for name in groups[0].scores if summary[f"reward/{name}"] is None]
    return summary | {"silent_rewards": silent, "left_out": left_out, "flat_groups": flat, "entropy": mean(surprises)}


def rollout_rows(
    groups: Sequence[ScoredGroup], advantages: Mapping[int, Sequence[float]] | None = None
) -> Iterator[Row]:
    """Yields a row of the rollout log for each reply.

    `advantages` maps a group's index to its advantages, and leaves out dropped groups. It is None in an evaluation.
    """
    for number, scored in enumerate(groups):
        values = (advantages or {}).get(number)
        for index, completion in enumerate(scored.group.episodes):
            row = {
                "group": number,
                "source": scored.group.prompt.origin,
                "prompt": scored.group.prompt.content,
                "completion": scored.texts[index],
                "answer": scored.group.prompt.answer,
                "reward": scored.rewards[index],
                "rewards": {name: scores[index] for name, scores in scored.scores.items()},
                **({} if advantages is None else {"advantage": values[index] if values else None}),
                "tokens": len(completion.token_ids),
                "truncated": completion.truncated,
                "stop_reason": completion.stop_reason,
            }
            if scored.main_reward:
                row["main_reward"] = scored.main_reward
            if failure := scored.failures[index]:
                row |= {"error": failure.message, "error_cause": failure.cause}
            yield row | scored.notes[index]
