"""Nothing is rounded to bf16 on its way into the master weights, or out of them."""

import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from llm_rl import InputError
from llm_rl.evaluation.export import export_model
from llm_rl.policy.description import describe_model
from llm_rl.policy.model import load_policy
from llm_rl.policy.tensor_files import write_tensors
from tests import tiny

BF16, LORA = "model.dtype=bfloat16", "model.lora={rank: 4}"


def parameters_of(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def check_start(folder, expected, *overrides):
    learner = tiny.learner_for(str(folder), *overrides)
    assert tiny.relative_error(tiny.snapshot(learner), expected) == 0
    assert learner.update(tiny.make_rollouts(shape=[(4, (6, 9))]), lr=1e-4).kl == 0


def take_small_step(learner):
    rollouts = [replace(rollout, reward=1.0) for rollout in tiny.make_rollouts(shape=[(4, (6, 9))])]
    assert learner.update(rollouts, lr=1e-5).grad_norm > 0


def save_checkpoint(base, folder, *overrides):
    """Saves a checkpoint after one small bf16 step, and returns the model's masters."""
    learner = tiny.learner_for(base, BF16, *overrides)
    take_small_step(learner)
    return tiny.save_checkpoint(learner, folder)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("llama", torch.float16), ("qwen3_moe", torch.float32), ("qwen3_5", torch.float32)]
)
def test_masters_start_from_the_stored_weights(model_folder, tmp_path, architecture, dtype):
    folder = shutil.copytree(model_folder(architecture), tmp_path / "model")
    tiny.make_model(architecture).to(dtype).save_pretrained(folder)
    check_start(folder, parameters_of(tiny.load_naive(folder)), BF16)


def test_masters_start_from_an_adapter_merged_or_trained_further(llama, adapter):
    adapted = peft.PeftModel.from_pretrained(tiny.load_naive(llama), adapter)
    own = {name: value for name, value in parameters_of(adapted.get_base_model()).items() if ".lora_" in name}
    check_start(adapter, own, BF16, LORA)
    check_start(adapter, parameters_of(adapted.merge_and_unload()), BF16)


@pytest.mark.parametrize(
    ("architecture", "kept_in"), [("llama", "training"), ("qwen3_moe", "masters"), ("qwen3_5", "training")]
)
def test_a_checkpoints_masters_are_exported_and_start_the_next_run(model_folder, tmp_path, architecture, kept_in):
    checkpoint = tmp_path / "checkpoint"
    masters = save_checkpoint(model_folder(architecture), checkpoint, "algorithm.advantage={type: gae}")
    (checkpoint / "training").rename(checkpoint / kept_in)
    exported = AutoModelForCausalLM.from_pretrained(export_model(str(checkpoint), tmp_path / "model", "float32"))
    assert tiny.relative_error(parameters_of(exported), masters) == 0
    assert "Precision" not in (tmp_path / "model" / "README.md").read_text()
    check_start(checkpoint, masters, BF16)
    check_start(checkpoint, masters)


def test_a_checkpoint_without_masters_is_said_to_be_rounded(llama, tmp_path, caplog):
    checkpoint = tmp_path / "checkpoints" / "step-1"
    save_checkpoint(llama, checkpoint)
    shutil.rmtree(checkpoint / "training")
    export_model(str(checkpoint), tmp_path / "as-trained", None)
    assert "masters" not in caplog.text
    card = export_model(str(checkpoint), tmp_path / "model", "float32") / "README.md"
    assert all("no float32 masters" in text for text in (caplog.text, card.read_text()))
    tiny.learner_for(str(checkpoint), BF16)
    assert "starts from their bf16 rounding" in caplog.text


def test_masters_of_other_weights_are_refused(llama, tmp_path):
    save_checkpoint(llama, tmp_path / "checkpoint")
    (tmp_path / "checkpoint" / "training" / "master.safetensors").unlink()
    other = {name: 2 * value for name, value in parameters_of(tiny.load_naive(llama)).items()}
    write_tensors(other.items(), tmp_path / "checkpoint" / "training", "master")
    with pytest.raises(InputError, match="do not match"):
        export_model(str(tmp_path / "checkpoint"), tmp_path / "model", "float32")


def test_an_adapter_is_saved_as_its_masters_and_evaluated_as_it_was_trained(adapter, tmp_path):
    learner = tiny.learner_for(adapter, BF16, LORA, "algorithm.advantage={type: gae}")
    take_small_step(learner)
    masters = tiny.save_checkpoint(learner, tmp_path)
    shutil.rmtree(tmp_path / "training")
    check_start(tmp_path, masters, BF16, LORA)
    evaluated = tiny.policy_for(tiny.recipe_for(str(tmp_path), BF16, LORA))
    assert tiny.relative_error(dict(evaluated.weights()), dict(learner.policy.weights())) == 0


def test_an_adapter_that_was_saved_rounded_is_read_from_its_masters(llama, adapter, tmp_path):
    """The first release saved a bf16 run's adapter in bf16."""
    learner = tiny.learner_for(adapter, BF16, LORA)
    tiny.save_checkpoint(learner, tmp_path / "checkpoint")
    learner.policy.save(tmp_path / "checkpoint", learner.policy.weights())
    check_start(tmp_path / "checkpoint", tiny.snapshot(learner), BF16, LORA)
    exported = tiny.load_naive(export_model(str(tmp_path / "checkpoint"), tmp_path / "model", None))
    expected = peft.PeftModel.from_pretrained(tiny.load_naive(llama), adapter).merge_and_unload()
    assert tiny.relative_error(parameters_of(exported), parameters_of(expected)) == 0


def test_the_first_releases_checkpoints_load_exactly(tmp_path):
    with tarfile.open(Path(tiny.__file__).parent / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    full, lora = (tmp_path / f"project/runs/{name}/checkpoints/step-6" for name in ("full", "lora"))
    check_start(full, load_file(full / "training" / "master.safetensors"), BF16)
    recipe = tiny.recipe_for(str(lora), "model.lora={rank: 2}")
    policy = load_policy(describe_model(str(lora), str(tmp_path / "project/model")), recipe, tiny.CPU)
    assert tiny.relative_error(dict(policy.weights()), load_file(lora / "training" / "master.safetensors")) == 0
