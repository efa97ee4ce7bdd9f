"""Reads and writes an adapter's files. Reading checks that the adapter and the model match tensor for tensor."""

import copy
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor

from llm_rl.errors import InputError, briefly
from llm_rl.policy.multimodal import Names, loads_without_towers, skeleton
from llm_rl.policy.tensor_files import NamedTensors, explaining_unreadable_weights

TRAINED = "default"
"""peft's name for the adapter that is trained. It appears in parameter names, but not in a saved file's keys."""
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class SavedAdapter:
    """An adapter as read from its files. Its names are those of the model class that it was made on."""

    config: Any
    tensors: dict[str, Tensor]
    """The tensors under their keys in the file."""
    parameters: dict[str, Tensor]
    """The same tensors by parameter name, after any renaming and fusing that peft does as it loads them."""
    targeted_modules: list[str]
    targeted_parameters: list[str]
    is_for_whole: bool
    """False if the adapter was made on just the language model of a multimodal checkpoint."""


@dataclass(frozen=True)
class AdapterFormat:
    """What writing an adapter needs besides its weights: peft's config, and the translation of names."""

    config: Any
    names: Names


def read_adapter(name: str, revision: str | None, model_config: Any) -> SavedAdapter:
    """Returns the adapter, or raises `InputError` if it does not fit the model. No weights of the model are loaded."""
    with explaining_unreadable_weights(name, ValueError, TypeError, KeyError):
        config = peft.PeftConfig.from_pretrained(name, revision=revision)
        stored = peft.load_peft_weights(name, device="cpu", revision=revision)
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "layer_replication", None):
        raise InputError(f"The adapter '{name}' adds a prompt or layers to its model. Name a plain LoRA adapter.")
    # The first release of llm-rl left peft's adapter name at the end of the keys of an embedding's adapter.
    tensors = {key.removesuffix(f".{TRAINED}"): tensor for key, tensor in stored.items()}
    misfits = []
    for whole in (True, False) if loads_without_towers(model_config) else (True,):
        try:
            return _fitted(config, tensors, model_config, whole)
        except _Misfit as misfit:
            misfits.append(misfit.args)
    raise InputError(
        f"The adapter '{name}' does not fit its base model: {min(misfits)[1]}\n"
        "Set base_model_name_or_path in its adapter_config.json to the model that it was trained on, "
        "or fetch its files again."
    )


class _Misfit(Exception):
    """The adapter does not fit one model class. The arguments are the number of tensors at fault, and the reason."""


def _fitted(config: Any, tensors: dict[str, Tensor], model_config: Any, whole: bool) -> SavedAdapter:
    """Lets peft load the adapter into a model without weights, and records where each tensor goes."""
    model = skeleton(model_config, whole)
    trial_config = copy.deepcopy(config)
    if isinstance(getattr(config, "init_lora_weights", None), str):
        trial_config.init_lora_weights = True  # methods such as PiSSA would decompose the absent weights
    loaded: dict[str, Tensor] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns about copying into meta tensors
            with torch.device("meta"):
                placed = peft.PeftModel(model, trial_config)
            placed.register_load_state_dict_pre_hook(lambda _, state, *others: loaded.update(state))
            result = peft.set_peft_model_state_dict(placed, tensors)
    except KeyError as error:
        raise _Misfit(len(tensors), f"it has no tensor {error}.") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise _Misfit(len(tensors), briefly(error)) from None
    tuner = placed.base_model
    missing = [_key_in_file(key) for key in result.missing_keys if tuner.prefix in key and TRAINED in key.split(".")]
    if unused := list(map(_key_in_file, result.unexpected_keys)):
        reason = f"the model has no place for {len(unused)} of its {len(tensors)} tensors, such as {unused[0]}."
        raise _Misfit(len(unused) + len(missing), reason)
    if missing:
        raise _Misfit(len(missing), f"it lacks {len(missing)} of the tensors that it targets, such as {missing[0]}.")
    parameters = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in loaded.items()}
    return SavedAdapter(config, tensors, parameters, tuner.targeted_module_names, tuner.targeted_parameter_names, whole)


def write_adapter(form: Any, weights: NamedTensors, folder: Path, untrained: dict[str, Tensor] | None = None) -> None:
    """Writes an adapter folder that peft and vLLM can load.

    `form` is an `AdapterFormat`. `weights` have the trained model's names, and `untrained` have the whole model's.
    `multimodal.py` explains the difference.
    """
    form.config.save_pretrained(folder)
    named = {form.names.in_whole(name): tensor.to("cpu", copy=True) for name, tensor in weights} | (untrained or {})
    tensors = {_PEFT_PREFIX + _key_in_file(name): tensor.contiguous() for name, tensor in named.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _key_in_file(parameter_name: str) -> str:
    return re.sub(rf"\.{TRAINED}\b", "", parameter_name.removeprefix(_PEFT_PREFIX))
