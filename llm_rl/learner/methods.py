"""Chooses the scoring passes and the step rule for a recipe's algorithm, and checks that it can run."""

from functools import partial

from llm_rl.config.schema import AlgorithmConfig, Recipe, TrpoLoss
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError
from llm_rl.learner.own_surrogate import own_surrogate
from llm_rl.learner.policy_runner import PolicyRunner
from llm_rl.learner.scoring_passes import ScoringPass, score_old, score_reference, score_with_critic
from llm_rl.learner.step_rules import AdamRule, StepRule
from llm_rl.learner.trpo import TrpoRule


def check_method(recipe: Recipe, ranks: Ranks) -> None:
    """Raises `InputError` if the algorithm cannot run on these ranks, or the user's surrogate is broken.

    It needs no weights, so call it before they load.
    """
    own_surrogate(recipe.algorithm.loss)
    if recipe.algorithm.loss.type == "trpo" and ranks.sharding.stage:
        raise InputError(
            f"trpo needs second derivatives, which DeepSpeed cannot take, and this launch asks for {ranks.sharding}. "
            "Run it in one process without DeepSpeed, or choose another algorithm.loss.type."
        )


def choose_scoring_passes(config: AlgorithmConfig) -> list[ScoringPass]:
    """Returns the scoring passes in the order to run them. The reference is first, since the others log a KL to it."""
    passes: list[ScoringPass] = []
    if config.kl.coef > 0:
        passes.append(score_reference)
    if config.advantage.type == "gae":
        passes.append(partial(score_with_critic, config=config.advantage))
    else:
        passes.append(score_old)
    return passes


def choose_step_rule(config: AlgorithmConfig, runner: PolicyRunner) -> StepRule:
    """Returns the rule that changes the weights."""
    return TrpoRule(runner, config.loss) if isinstance(config.loss, TrpoLoss) else AdamRule(runner, config)
