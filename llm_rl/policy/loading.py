"""Reads a model's full weights, and checks that the files and the model match tensor for tensor."""

import copy
import json
import logging
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import GenerationConfig

from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.multimodal import Names, auto_class
from llm_rl.policy.tensor_files import explaining_unreadable_weights

log = logging.getLogger(__name__)

# Attention masks and rotary frequencies, which older versions of transformers saved.
_STALE_BUFFER = re.compile(r"(attn|attention)\.(masked_)?bias$|\.inv_freq$")
# Value, reward and multi-token heads. The next token's probabilities do not depend on them.
_OTHER_HEAD = re.compile(r"(model\.)?(v_head|value_head|score|mtp\w*)\.")


def read_base(
    description: ModelDescription, dtype: torch.dtype, whole: bool = False, untied: bool = False, **options: Any
) -> Any:
    """Returns the base model in `dtype`, without any adapter. `options` go to `from_pretrained`.

    `whole` includes a multimodal model's vision and audio towers. `untied` gives the output layer a weight of its own,
    which the caller must fill in.
    """
    name = description.base
    config = copy.deepcopy(description.config)
    if untied:
        set_tying(config, False)
    with explaining_unreadable_weights(name):
        model, report = auto_class(config, whole).from_pretrained(
            name,
            config=config,
            revision=description.revisions.get(name),
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # hub kernels need a network, and may have no backward pass
            output_loading_info=True,
            **options,
        )
    output_weight = model.get_output_embeddings().weight
    filled_by_caller = {key for key, tensor in model.named_parameters() if untied and tensor is output_weight}
    if missing := sorted(set(report["missing_keys"]) - filled_by_caller):
        raise InputError(f"'{name}' has no weights for {missing[0]}. Set model.name to a whole causal language model.")
    if report["unexpected_keys"]:
        _check_unused(description, sorted(report["unexpected_keys"]))
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        # transformers loads inconsistent generation settings, but would refuse to save a checkpoint with them.
        model.generation_config = GenerationConfig(eos_token_id=sorted(description.stop_ids) or None)
    return model


def _check_unused(description: ModelDescription, keys: list[str]) -> None:
    """Raises `InputError` if the files hold tensors that the model did not load and might need."""
    names = Names.of(description.config)
    unused = [key for key in keys if not names.is_in_tower(key) and not _STALE_BUFFER.search(key)]
    if placeless := [key for key in unused if not _OTHER_HEAD.match(key)]:
        raise InputError(
            f"The model that the config.json of '{description.base}' describes has no place for {len(placeless)} of "
            f"its tensors, such as {placeless[0]}. Restore the config that belongs to these weights, or remove those "
            "tensors if the model does not need them."
        )
    if unused:
        log.warning("%s of '%s' is no part of the language model, and is left out.", unused[0], description.base)


def set_tying(config: Any, tied: bool) -> None:
    """Records in `config` whether the embedding and the output layer share a weight."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied


def is_tied(model: Any) -> bool:
    """Returns whether the embedding and the output layer really share a weight, whatever the config says."""
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def is_stored_in_bf16(description: ModelDescription) -> bool:
    """Returns whether all of the base's weights are stored in bf16.

    It reads the files' headers, since a config's `dtype` may be absent or may not hold for every tensor.
    """
    files = ["model.safetensors"]
    if not description.base_file(files[0]):
        if not (index := description.base_file("model.safetensors.index.json")):
            return False  # the dtypes in a pickle cannot be known without loading it
        files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    for file in files:
        with safe_open(description.base_file(file), "pt") as tensors:
            if any(tensors.get_slice(key).get_dtype() in ("F16", "F32", "F64") for key in tensors.keys()):  # noqa: SIM118
                return False
    return True
