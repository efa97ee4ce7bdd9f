"""What to sample for an evaluation, and the scores that follow."""

from collections.abc import Sequence

from llm_rl.config import Recipe
from llm_rl.records import Prompt, Row, ScoredGroup
from llm_rl.runs.rows import batch_summary, mean
from llm_rl.sampling.protocol import Request, derive_seed


def evaluation_requests(prompts: Sequence[Prompt], recipe: Recipe) -> list[Request]:
    """The seeds are the same at every step, so that two scores differ by the weights and not by the draw."""
    config, max_new_tokens = recipe.evaluation, recipe.sampling.max_new_tokens
    return [
        Request(prompt, config.samples, max_new_tokens, config.temperature, derive_seed(recipe.run.seed, "eval", index))
        for index, prompt in enumerate(prompts)
    ]


def evaluation_summary(groups: Sequence[ScoredGroup], main_reward: str) -> Row:
    """A reply passes where the main reward is at least 1."""
    rates = [mean(None if score is None else score >= 1 for score in scored.scores[main_reward]) for scored in groups]
    return {"pass@1": mean(rates), "problems": len(groups), **batch_summary(groups)}
