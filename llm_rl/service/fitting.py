"""Adapts a job's recipe to the host's memory. It runs as the first command of a job that names no recipe."""

import argparse
from contextlib import suppress
from pathlib import Path

from llm_rl.config.recipe_files import load_recipe, recipe_text
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError
from llm_rl.planning.launch_configs import planned_ranks
from llm_rl.planning.memory_estimate import GIB, MemoryEstimate
from llm_rl.planning.memory_settings import fitted
from llm_rl.policy.description import describe_model
from llm_rl.runs.folder import replace_text
from llm_rl.sampling.backends import choose_backend

_TYPICAL_PROMPT_TOKENS = 512
_LORA_LR_FACTOR = 10


def fit_to_host(path: Path, ranks: Ranks) -> None:
    """Rewrites the recipe at `path` with the first settings that fit. Exits with a message if not even LoRA does."""
    recipe = load_recipe(path)
    if recipe.model.lora or Path(path.parent, recipe.run.dir).exists():
        return
    model = describe_model(recipe.model.name)
    longest = _TYPICAL_PROMPT_TOKENS + recipe.sampling.max_new_tokens
    lora = ["model.lora={}", f"optimizer.lr={recipe.peak_lr * _LORA_LR_FACTOR}"]
    automatic = "sampling.memory_share=null"  # a job that an earlier release queued has a fixed share
    for changes in ([], [automatic], [*lora, automatic], [*lora, automatic, "sampling.backend=embedded"]):
        changed = load_recipe(recipe, changes)
        estimate = fitted(MemoryEstimate.of(changed, model, choose_backend(changed, model, ranks), ranks, longest))
        if estimate.fits:
            return replace_text(path, recipe_text(changed))
    raise SystemExit(
        f"error: Even with LoRA, this job needs about {estimate.peak / GIB:.1f} GiB, and may use "
        f"{estimate.usable / GIB:.1f}. Choose a smaller model, or fewer sampling.max_new_tokens."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--config_file")
    parser.add_argument("--num_processes", type=int)
    arguments = parser.parse_args()
    with suppress(InputError):  # training will hit the same error, and report it
        fit_to_host(Path("recipe.yaml"), planned_ranks(arguments.config_file, arguments.num_processes, None))
