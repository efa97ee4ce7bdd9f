"""`llm-rl export`: a plain Hugging Face model with a card, from a run or a checkpoint."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import torch

from llm_rl.errors import InputError, writing_to
from llm_rl.evaluation.targets import Target, enclosing_run, expand
from llm_rl.policy.description import describe_model
from llm_rl.policy.model import load_model
from llm_rl.policy.saving import write_model
from llm_rl.ranks import Ranks
from llm_rl.recipe import load_recipe, recipe_text
from llm_rl.runs.folder import RunFolder

_ABOUT_THE_RECIPE = "Prompt the model as `data` describes. Rewards and data passed from Python replace the recipe's."


def export_model(source: str, folder: Path, dtype: str | None) -> Path:
    """A run stands for its last checkpoint."""
    if not Path(source).expanduser().is_dir():
        raise InputError(f"There is no folder {source}. Name a run's folder or one of its checkpoints.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one.")
    if enclosing_run(folder):
        raise InputError(f"{folder} is among a run's checkpoints, and would be taken for one. Name another folder.")
    target = expand(source)[-1]
    description, card = describe_model(target.model), _card(target)
    # An adapter's changes are often too small to survive being added to bf16 weights.
    exact = "bfloat16" if description.config.dtype == torch.bfloat16 and not description.adapter else "float32"
    recipe = load_recipe({"model": {"name": target.model, "dtype": exact}})
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
    try:
        model = load_model(description, recipe, Ranks(torch.device("cpu")))[0].to(getattr(torch, dtype or exact))
        model.config.dtype, partial = model.dtype, staging / "model"
        with writing_to(folder):
            partial.mkdir()
            write_model(model, model.state_dict().items(), partial)
            description.tokenizer.save_pretrained(partial)
            (partial / "README.md").write_text(card, encoding="utf-8")
            if folder.exists():  # it may be a mount point or the working directory
                for file in partial.iterdir():
                    shutil.move(file, folder)
            else:
                partial.rename(folder)
    finally:
        shutil.rmtree(staging)
    return folder


def _card(target: Target) -> str:
    header = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [llm-rl, reinforcement-learning]"]
    if target.run is None:
        return "\n".join(["---", *header, "---", "", "Exported by llm-rl from a folder outside any run.", ""])
    recipe = load_recipe(target.run / "recipe.yaml", ["sampling.servers=null"])  # a card is made to be published
    if not Path(base := target.recipe().model.name).is_absolute():
        header.append(f"base_model: {json.dumps(base)}")
    rewards = ", ".join(RunFolder(target.run).identity()["rewards"])
    lines = ["---", *header, "---", "", f"Fine-tuned with llm-rl for {target.step} steps, on the rewards: {rewards}."]
    lines += ["", "## Scores", ""]
    rows = [row for row in RunFolder(target.run).read("eval") if row["step"] <= target.step and row.get("interval")]
    if rows:
        lines += ["On the run's held-out data. Step 0 is the starting model.", ""]
        lines += ["| Step | pass@1 | 95% interval | Problems |", "|---|---|---|---|"]
    for row in rows:
        low, high = row["interval"]
        lines.append(f"| {row['step']} | {row['pass@1']:.1%} | {low:.1%} to {high:.1%} | {row['problems']} |")
    if not rows or rows[-1]["step"] != target.step:
        lines += ["", f"The run did not evaluate step {target.step}."]
    text = recipe_text(recipe)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    lines += ["", "## Recipe", "", _ABOUT_THE_RECIPE, "", f"{fence}yaml\n{text}{fence}", ""]
    return "\n".join(lines)
