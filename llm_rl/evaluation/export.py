"""`llm-rl export`: a plain Hugging Face model with a card, from a run or a checkpoint."""

import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from llm_rl.errors import InputError, writing_to
from llm_rl.evaluation.model_card import model_card
from llm_rl.evaluation.targets import Target, expand
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.exact import exact_model, has_lost_masters, has_masters
from llm_rl.policy.loading import read_base
from llm_rl.policy.multimodal import Names, loads_without_towers
from llm_rl.policy.saving import write_model, write_processors
from llm_rl.runs.folder import enclosing_run

log = logging.getLogger(__name__)

_ROUNDED = (
    "These weights come from a bfloat16 checkpoint that has no float32 masters, "
    "so changes too small for bfloat16 are not in them."
)


def export_model(source: str, folder: Path, dtype: str | None) -> Path:
    """A run stands for its last checkpoint."""
    if not Path(source).expanduser().is_dir():
        raise InputError(f"There is no folder {source}. Name a run's folder or one of its checkpoints.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one.")
    if enclosing_run(folder):
        raise InputError(f"{folder} is among a run's checkpoints, and would be taken for one. Name another folder.")
    target = expand(source)[-1]
    description, card = target.describe(), model_card(target)
    # An adapter's changes are often too small to survive being added to bf16 weights.
    as_trained = "bfloat16" if description.config.dtype == torch.bfloat16 and not description.adapter else "float32"
    precision = getattr(torch, dtype or as_trained)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
    try:
        is_exact = precision == torch.float32 or description.adapter
        model = exact_model(description) if is_exact else read_base(description, precision, whole=True)
        if precision == torch.float32 and _is_only_rounded(description):
            log.warning("%s: %s A run's newest checkpoint keeps its masters.", target.name, _ROUNDED)
            card += f"\n## Precision\n\n{_ROUNDED}\n"
        if start := _multimodal_start(target, description):
            whole = exact_model(start)
            Names.of(start.config).put_into_whole(model, whole)
            model = whole
        _cast(model, precision)
        partial = staging / "model"
        with writing_to(folder):
            partial.mkdir()
            write_model(model, model.state_dict().items(), partial)
            write_processors(model, start or description, partial)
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


def _is_only_rounded(description: ModelDescription) -> bool:
    if description.adapter:
        return has_lost_masters(description)
    return description.config.dtype == torch.bfloat16 and not has_masters(description)


def _multimodal_start(target: Target, checkpoint: ModelDescription) -> ModelDescription | None:
    """The model that the run started from, if it has towers that the run's checkpoints leave out."""
    if target.run is None or checkpoint.adapter or "_text" not in checkpoint.config.model_type:
        return None  # the language model of a multimodal one has a type such as qwen3_5_text
    try:
        start = expand(str(target.run))[0].describe()
    except InputError as error:
        log.warning("Any vision tower is left out, since the run's starting model is needed for it. %s", error)
        return None
    return start if loads_without_towers(start.config) else None


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Unlike `model.to`, it spares the tensors that transformers keeps in fp32, such as some routers' biases."""
    spared = model._keep_in_fp32_modules_strict or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(re.search(pattern, name) for pattern in spared):
            tensor.data = tensor.data.to(dtype)
    for config in (model.config, *(getattr(model.config, key) for key in model.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
