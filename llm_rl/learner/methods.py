"""Which learner a recipe needs, and whether it can run."""

from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError
from llm_rl.learner.critic import CriticLearner
from llm_rl.learner.own_surrogate import own_surrogate
from llm_rl.learner.trpo import TrpoLearner
from llm_rl.learner.update import Learner


def choose_learner(recipe: Recipe, ranks: Ranks) -> type[Learner]:
    algorithm = recipe.algorithm
    own_surrogate(algorithm.loss)
    if algorithm.loss.type != "trpo":
        return CriticLearner if algorithm.advantage.type == "gae" else Learner
    if ranks.sharding.stage:
        raise InputError(
            f"trpo needs second derivatives, which DeepSpeed cannot take, and this launch asks for {ranks.sharding}. "
            "Run it in one process without DeepSpeed, or choose another algorithm.loss.type."
        )
    return TrpoLearner
