"""What to tell a user who has run out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from llm_rl.config.schema import Recipe
from llm_rl.distributed.sharding import shipped_launch_config
from llm_rl.errors import OutOfMemory, TrainingError, briefly, is_out_of_memory


@contextmanager
def explaining_out_of_memory(phase: str, recipe: Recipe) -> Iterator[None]:
    """Turns a failed allocation into an OutOfMemory error that names the setting to change.

    `phase` is "loading", "sampling", "the update" or "saving" in training, and "evaluation" for `llm-rl eval`.
    """
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, TrainingError) or not is_out_of_memory(error):
            raise
        resumed = "the evaluation" if phase == "evaluation" else "the run"
        raise OutOfMemory(
            f"Out of memory in {phase} ({briefly(error)[:120]}).\n"
            f"{_advice(phase, recipe)} The same command with that change resumes {resumed}."
        ) from None


def _advice(phase: str, recipe: Recipe) -> str:
    # Halving the share would be too much, because vLLM's weights take a fixed part of it.
    lower_share = f"sampling.memory_share={0.8 * recipe.sampling.share_or_default:.2g}"
    if phase == "evaluation":
        return f"Add --set {lower_share}."
    if phase == "sampling":
        return f"Set {lower_share}."
    if phase in ("loading", "saving"):
        zero3 = shipped_launch_config("zero3")
        return f"Set {lower_share}, or launch with {zero3}; `llm-rl check` compares the choices."
    lower_budget = f"memory.micro_batch_tokens={max((recipe.memory.micro_batch_tokens or 0) // 2, 1)}"
    if recipe.memory.activation_checkpointing:
        return f"Set {lower_budget}; if one completion is longer than that, lower sampling.max_new_tokens."
    return f"Set {lower_budget}, or memory.activation_checkpointing=true."
