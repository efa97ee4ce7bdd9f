"""A job's first step, where it names no recipe: turn LoRA on if the host cannot tune all of the model's weights."""

import argparse
from contextlib import suppress
from pathlib import Path

from llm_rl.checking import planned_ranks
from llm_rl.errors import InputError
from llm_rl.footprint import Footprint
from llm_rl.memory import fitted
from llm_rl.policy.description import describe_model
from llm_rl.ranks import Ranks
from llm_rl.recipe import load_recipe, recipe_text
from llm_rl.runs.folder import replace_text
from llm_rl.sampling.backends import choose_backend

_TYPICAL_PROMPT_TOKENS = 512
_LORA_LR_FACTOR = 10


def fit_to_host(path: Path, ranks: Ranks) -> None:
    recipe = load_recipe(path)
    if recipe.model.lora or Path(path.parent, recipe.run.dir).exists():
        return
    model, longest = describe_model(recipe.model.name), _TYPICAL_PROMPT_TOKENS + recipe.sampling.max_new_tokens
    if not fitted(Footprint.of(recipe, model, choose_backend(recipe, model, ranks), ranks, longest)).fits:
        changes = ["model.lora={}", f"optimizer.lr={recipe.peak_lr * _LORA_LR_FACTOR}"]
        replace_text(path, recipe_text(load_recipe(recipe, changes)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--config_file")
    parser.add_argument("--num_processes", type=int)
    arguments = parser.parse_args()
    with suppress(InputError):  # training will meet the same fault, and report it
        fit_to_host(Path("recipe.yaml"), planned_ranks(arguments.config_file, arguments.num_processes, None))
