"""Everything about a model that is known before its weights load."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file

from llm_rl.config.schema import ModelConfig, Recipe
from llm_rl.errors import InputError, briefly
from llm_rl.policy import adapter_files, multimodal


@dataclass(frozen=True)
class ModelDescription:
    """A model's location, config and tokenizer. `describe_model` makes one."""

    base: str
    """The hub name or absolute path of the full weights."""
    adapter: str | None
    """The hub name or absolute path of a LoRA adapter that the run starts from."""
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]
    """Every end-of-sequence token that the tokenizer or one of the configs declares."""
    revisions: dict[str, str]
    """The hub commit of `base` and of `adapter`, by name. Pass it to every load, so that all see the same files."""

    @property
    def context_length(self) -> int | None:
        """The most positions that the model supports, or None if its config gives no limit."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def skeleton(self) -> Any:
        """Returns the model on the meta device, with no weights."""
        return multimodal.skeleton(self.config)

    def base_file(self, filename: str) -> str | None:
        """Returns the local path of one of the base model's files, or None if it has no such file."""
        return _optional_file(self.base, filename, self.revisions.get(self.base))

    def read_adapter(self) -> adapter_files.SavedAdapter:
        """Returns the starting adapter, read from its files."""
        assert self.adapter is not None
        return adapter_files.read_adapter(self.adapter, self.revisions.get(self.adapter), self.config)

    @property
    def has_experts(self) -> bool:
        """Whether the model is a mixture of experts."""
        text = self.config.get_text_config()
        return any(getattr(text, key, None) for key in ("num_experts", "num_local_experts", "n_routed_experts"))


def describe_model(name: str, base: str | None = None, revisions: Mapping[str, str] | None = None) -> ModelDescription:
    """Returns the description of a hub model or a folder, or raises `InputError` if it cannot be trained.

    `base` replaces the base model that an adapter names. `revisions` maps hub names to the commits to use.
    """
    name = _absolute(name)
    pinned = dict(revisions or {})

    def file_of(model: str, filename: str) -> str | None:
        path = _optional_file(model, filename, pinned.get(model))
        if path and not Path(model).is_dir():
            pinned[model] = Path(path).parent.name  # the hub's cache names a snapshot by its commit
        return path

    def load(kind: Any, model: str, **options: Any) -> Any:
        return kind.from_pretrained(model, revision=pinned.get(model), **options)

    try:
        if adapter_config := file_of(name, "adapter_config.json"):
            adapter = json.loads(Path(adapter_config).read_bytes())
            base = _absolute(base or adapter["base_model_name_or_path"])
            if adapter.get("revision") and not Path(base).is_dir():
                pinned.setdefault(base, adapter["revision"])
        else:
            base = name
        file_of(base, "config.json")  # pins the commit before anything is loaded from it
        config = load(AutoConfig, base, trust_remote_code=False)
        has_tokenizer = file_of(name, "tokenizer_config.json")
        tokenizer = load(AutoTokenizer, name if has_tokenizer else base, config=config, trust_remote_code=False)
        generation = load(GenerationConfig, base) if file_of(base, "generation_config.json") else None
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the model '{name}': {briefly(error)}\n"
            "Set model.name to a Hugging Face model such as HuggingFaceTB/SmolLM2-135M-Instruct, or to a model "
            "or checkpoint folder. For a gated model, run `hf auth login` first."
        ) from None
    # Encoders such as BERT have a causal class too, but their checkpoints were not trained as one.
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or is_encoder or config.is_encoder_decoder:
        raise InputError(f"'{name}' ({config.model_type}) is not a causal language model. Set model.name to one.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"'{name}' is quantised and cannot be trained. Set model.name to its unquantised version.")
    if set(tokenizer.encode("a 1", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        # Without tokenizer files, transformers makes an empty tokenizer and says nothing.
        raise InputError(f"'{name}' has no tokenizer files. Save the model's tokenizer into that folder.")
    stop_ids: set[int] = set()
    for owner in (tokenizer, config, config.get_text_config(), generation):
        declared = getattr(owner, "eos_token_id", None)
        stop_ids.update([declared] if isinstance(declared, int) else declared or [])
    description = ModelDescription(
        base, name if adapter_config else None, config, tokenizer, frozenset(stop_ids), pinned
    )
    if description.adapter:
        description.read_adapter()  # an adapter that does not fit is refused here, before the base's weights load
    return description


def room_for_prompt(recipe: Recipe, model: ModelDescription) -> int:
    """Returns the most tokens that a prompt may have, so that the longest reply still fits in the context."""
    limit, new_tokens = recipe.data.max_prompt_tokens, recipe.sampling.max_new_tokens
    if model.context_length is None:
        return limit
    if new_tokens >= model.context_length:
        raise InputError(
            f"sampling.max_new_tokens={new_tokens} leaves no room for a prompt in this model's "
            f"{model.context_length} positions. Lower it."
        )
    return min(limit, model.context_length - new_tokens)


def compute_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    """Returns the dtype that the model computes in. `auto` means bf16 if the device supports it natively, else fp32."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cuda":  # an estimate may be for another machine's GPUs
        native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def cache_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """Returns the size of one token's keys and values in all layers. It is too high if some have no attention."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", 1)
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    return 2 * text.num_hidden_layers * kv_heads * head_size * dtype.itemsize


def rotation_follows_length(model: Any) -> bool:
    """Returns whether the rotary frequencies depend on the largest position in each forward pass."""
    kinds = str([getattr(module, "rope_type", "") for module in model.modules()])
    return "dynamic" in kinds or "longrope" in kinds


def _absolute(name: str) -> str:
    if Path(name).exists():
        return str(Path(name).resolve())
    if name.startswith((".", "/")) or name.count("/") > 1:
        raise InputError(f"The model folder {name} does not exist. Correct model.name.")
    return name


def _optional_file(name: str, filename: str, revision: str | None) -> str | None:
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, filename, revision=revision, **quietly)
