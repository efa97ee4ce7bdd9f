"""Writes a checkpoint as a plain Hugging Face model with a model card, for `llm-rl export`."""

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
from llm_rl.runs.writable import refusing_unwritable

log = logging.getLogger(__name__)

_ROUNDED = (
    "These weights come from a bfloat16 checkpoint that has no float32 masters, "
    "so changes too small for bfloat16 are not in them."
)


def export_model(source: str, folder: Path, dtype: str | None) -> Path:
    """Writes the model into `folder`, and returns that folder.

    `source` is a checkpoint, or a run, whose last checkpoint is taken. With `dtype=None`, the model keeps the precision
    that it was trained in, and a merged adapter is written in float32.
    """
    if not Path(source).expanduser().is_dir():
        raise InputError(f"There is no folder {source}. Name a run's folder or one of its checkpoints.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one.")
    if enclosing_run(folder):
        raise InputError(f"{folder} is among a run's checkpoints, and would be taken for one. Name another folder.")
    target = expand(source)[-1]
    description = target.describe()
    card = model_card(target)
    # An adapter's changes are often too small to survive being added to bf16 weights.
    as_trained = "bfloat16" if description.config.dtype == torch.bfloat16 and not description.adapter else "float32"
    precision = getattr(torch, dtype or as_trained)
    # The files are written beside the folder first, so that a failed export leaves nothing in it.
    with refusing_unwritable(folder, "Name another folder."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
    try:
        needs_float32 = precision == torch.float32 or description.adapter
        model = exact_model(description) if needs_float32 else read_base(description, precision, whole=True)
        if precision == torch.float32 and _has_only_rounded_weights(description):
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
            if folder.exists():  # it is not replaced, since it may be a mount point or the working directory
                for file in partial.iterdir():
                    shutil.move(file, folder)
            else:
                partial.rename(folder)
    finally:
        shutil.rmtree(staging)
    return folder


def _has_only_rounded_weights(description: ModelDescription) -> bool:
    """Returns whether the weights, or an adapter's base, were saved in bf16 without float32 master weights."""
    if description.adapter:
        return has_lost_masters(description)
    return description.config.dtype == torch.bfloat16 and not has_masters(description)


def _multimodal_start(target: Target, checkpoint: ModelDescription) -> ModelDescription | None:
    """Returns the run's starting model if it has vision or audio towers, which the run's checkpoints leave out."""
    if target.run is None or checkpoint.adapter or "_text" not in checkpoint.config.model_type:
        return None  # the language part of a multimodal model has a type such as qwen3_5_text
    try:
        start = expand(str(target.run))[0].describe()
    except InputError as error:
        log.warning("Any vision tower is left out, since the run's starting model is needed for it. %s", error)
        return None
    return start if loads_without_towers(start.config) else None


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Casts like `model.to`, except for the tensors that transformers keeps in fp32, such as some routers' biases."""
    kept_in_fp32 = model._keep_in_fp32_modules_strict or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(re.search(pattern, name) for pattern in kept_in_fp32):
            tensor.data = tensor.data.to(dtype)
    for config in (model.config, *(getattr(model.config, key) for key in model.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
