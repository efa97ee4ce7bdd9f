"""Builds an evaluation's sampler requests, and its result. Training and `llm-rl eval` share this."""

from collections.abc import Sequence

from llm_rl.config.schema import Recipe
from llm_rl.evaluation.scores import Scores
from llm_rl.planning.run_plan import RunPlan
from llm_rl.records import Prompt, Row, ScoredGroup
from llm_rl.rewards.grader import rank_failures
from llm_rl.runs.rows import batch_summary, rollout_rows
from llm_rl.sampling.protocol import Request, derive_seed


def evaluation_requests(prompts: Sequence[Prompt], recipe: Recipe, top_p: float = 1.0) -> list[Request]:
    """Returns a request for each prompt. Seeds are the same at every step, so scores differ only by the weights."""
    config, max_new_tokens, seed = recipe.evaluation, recipe.sampling.max_new_tokens, recipe.run.seed
    settings = config.samples, max_new_tokens, config.temperature
    stop = tuple(recipe.sampling.stop)
    return [
        Request(prompt, *settings, derive_seed(seed, "eval", index), top_p, needs_logprobs=False, stop=stop)
        for index, prompt in enumerate(prompts)
    ]


def evaluation_result(groups: Sequence[ScoredGroup], plan: RunPlan) -> tuple[Row, list[Row]]:
    """Returns the evaluation's scores, and its replies as rows of the rollout log."""
    groups = rank_failures(groups)
    replies = list(rollout_rows(groups))
    scores = Scores.of(replies, plan.grader.main_reward).summary()
    return scores | {"held_out": plan.evaluation_set.is_held_out} | batch_summary(groups), replies
