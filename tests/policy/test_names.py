"""Tensors keep their names on the way in and out, and one that has no place is refused."""

import json
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from llm_rl import InputError, train
from llm_rl.evaluation.export import export_model
from llm_rl.policy.description import describe_model
from llm_rl.policy.model import load_policy
from reward_models.functions import RewardError
from reward_models.learned import LearnedReward
from tests import tiny

LORA = "model.lora={rank: 4}"


def named_class(folder):
    """Returns the model in the class that its config names, as TRL would load it."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def with_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        return peft.PeftModel.from_pretrained(named_class(base), adapter).eval()


def peft_adapter(model, folder, **settings):
    """Saves an adapter whose B matrices are not zero, and returns the model with the adapter attached."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval()


@torch.no_grad()
def error(model, expected):
    """Returns the relative error between two models' log-probabilities. `model` may also be a policy."""
    rollouts = tiny.make_rollouts(shape=[(5, (12,))])
    if hasattr(model, "scorer"):
        actual = model.scorer(model.scorer.prepare(rollouts), 1.0)
    else:
        (actual,) = tiny.naive_logprobs(model, rollouts)
    return tiny.relative_error(actual, tiny.naive_logprobs(expected, rollouts)[0])


def policy_for(folder, *overrides):
    return tiny.policy_for(tiny.recipe_for(str(folder), "algorithm.kl.coef=0", *overrides))


def changed_copy(source, folder, file, change):
    shutil.copytree(source, folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    save_file(change(tensors), folder / file, metadata={"format": "pt"})
    return str(folder)


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        ("qwen3_5", "all-linear"),
        ("qwen3_5", r"model\.language_model\.layers\.1\..*_proj"),
        ("qwen3_5_moe", ["q_proj", "in_proj_qkv"]),
        ("gemma3", "all-linear"),
        ("gemma4", r".*language_model.*\.[qv]_proj"),
        ("llama4", ["q_proj"]),
    ],
)
@pytest.mark.slow
def test_an_adapter_of_a_multimodal_model_comes_in_and_goes_out_whole(model_folder, tmp_path, architecture, targets):
    base, theirs, ours = model_folder(architecture), tmp_path / "theirs", tmp_path / "ours"
    expected = peft_adapter(named_class(base), theirs, target_modules=targets)
    assert error(named_class(base), expected) > 0.005
    assert error(policy_for(theirs), expected) < 1e-5
    policy = policy_for(theirs, LORA)
    assert error(policy, expected) < 1e-5

    policy.save(ours, policy.weights())
    saved = [load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)]
    assert tiny.relative_error(*saved) == 0
    assert error(with_peft(base, ours), expected) < 1e-5
    assert error(AutoModelForCausalLM.from_pretrained(ours), expected) < 1e-5
    assert error(policy_for(ours, LORA), expected) < 1e-5

    exported = named_class(export_model(str(theirs), tmp_path / "model", None))
    assert tiny.relative_error(exported.state_dict(), expected.merge_and_unload().state_dict()) < 1e-6


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"])
def test_a_new_adapter_takes_effect_in_the_class_that_its_base_names(model_folder, tmp_path, architecture):
    base = model_folder(architecture)
    policy = policy_for(base, LORA)
    tiny.shake(policy)
    policy.save(tmp_path, policy.weights())
    assert not any("vision" in name for name in policy.trained_parameters())
    assert error(policy, named_class(base)) > 0.01
    assert error(policy, with_peft(base, tmp_path)) < 1e-5
    assert error(policy, AutoModelForCausalLM.from_pretrained(tmp_path)) < 1e-5


def test_an_adapter_of_the_language_model_alone_still_loads(model_folder, tmp_path):
    """The first release saved adapters under the language model's names."""
    base, theirs = model_folder("qwen3_5"), tmp_path / "theirs"
    expected = peft_adapter(tiny.load_naive(base), theirs, target_modules=["q_proj", "down_proj"])
    policy = policy_for(theirs, LORA)
    policy.save(tmp_path / "ours", policy.weights())
    assert error(policy, expected) < 1e-5
    assert error(with_peft(base, tmp_path / "ours"), expected) < 1e-5
    exported = named_class(export_model(str(theirs), tmp_path / "model", None))
    assert type(exported) is type(named_class(base))
    assert error(exported, expected) < 1e-5


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3"])
def test_a_fully_tuned_multimodal_model_is_exported_with_its_tower(model_folder, recipe, tmp_path, architecture):
    base = shutil.copytree(model_folder(architecture), tmp_path / "base")
    (base / "preprocessor_config.json").write_text("{}")
    result = train(recipe, [f"model.name={base}", "run.steps=1", "evaluation.samples=1"])
    trained, start = named_class(result.checkpoint), named_class(base)
    exported = named_class(export_model(str(result.run_dir), tmp_path / "model", None))
    assert error(exported, trained) < 1e-6 < error(exported, start)
    assert error(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), trained) < 1e-5
    towers = [{n: t for n, t in model.state_dict().items() if ".vis" in n} for model in (exported, start)]
    assert tiny.relative_error(*towers) == 0
    assert (tmp_path / "model" / "preprocessor_config.json").exists()


@pytest.mark.filterwarnings("ignore:.*(tie|save_embedding_layers)")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "use_dora": True},
    ],
    ids=["output layer", "embedding", "DoRA and a saved output layer"],
)
def test_merging_into_one_of_two_tied_layers_leaves_the_other(llama, tmp_path, settings):
    expected = peft_adapter(named_class(llama), tmp_path / "adapter", **settings)
    assert error(policy_for(tmp_path / "adapter"), expected) < 1e-5
    exported = named_class(export_model(str(tmp_path / "adapter"), tmp_path / "model", None))
    assert not exported.config.tie_word_embeddings
    assert error(exported, expected) < 1e-5


@pytest.mark.filterwarnings("ignore:.*(tie|save_embedding_layers)")
def test_an_embeddings_adapter_and_own_weights_survive_further_training(model_folder, tmp_path):
    base = model_folder("qwen3")
    model = named_class(base)
    model.get_input_embeddings().weight.data *= 2
    peft_adapter(model, tmp_path / "theirs", target_modules=["embed_tokens", "q_proj"])
    policy = policy_for(tmp_path / "theirs", LORA)
    tiny.shake(policy)
    policy.save(tmp_path / "ours", policy.weights())
    assert error(policy, with_peft(base, tmp_path / "ours")) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: {name.replace("layers.1", "layers.7"): t for name, t in tensors.items()},
            "no place.*layers.7",
        ),
        (lambda tensors: {name: t for name, t in tensors.items() if "1.mlp.up_proj" not in name}, "lacks 2.*up_proj"),
        (lambda tensors: {name: t[:, :2].contiguous() for name, t in tensors.items()}, "size mismatch"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_before_weights_load(adapter, tmp_path, change, message):
    with pytest.raises(InputError, match=f"does not fit.*{message}"):
        describe_model(changed_copy(adapter, tmp_path / "adapter", "adapter_model.safetensors", change))


def test_a_models_tensor_that_has_no_place_is_refused(llama, tmp_path, caplog):
    def with_extra(name):
        return changed_copy(llama, tmp_path / name, "model.safetensors", lambda t: t | {name: torch.ones(128)})

    with pytest.raises(InputError, match=r"no place for 1 of its tensors.*q_proj\.bias"):
        policy_for(with_extra("model.layers.0.self_attn.q_proj.bias"))
    policy_for(with_extra("v_head.summary.weight"))
    assert "v_head.summary.weight of" in caplog.text


def test_an_adapter_follows_a_base_that_has_moved(llama, adapter, tmp_path):
    moved, old = shutil.copytree(llama, tmp_path / "base"), shutil.copytree(adapter, tmp_path / "adapter")
    config = json.loads((old / "adapter_config.json").read_text())
    (old / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(tmp_path / "gone")}))
    for tuning in ("model.lora=null", LORA):
        policy = load_policy(describe_model(str(old), str(moved)), tiny.recipe_for(str(old), tuning), tiny.CPU)
        assert error(policy, with_peft(llama, adapter)) < 1e-5
    policy.save(tmp_path / "saved", policy.weights())
    assert describe_model(str(tmp_path / "saved")).base == str(moved)


def test_hub_weights_load_at_their_pinned_commits(llama, adapter, tmp_path, monkeypatch):
    """In this offline cache, `main` has moved on to other weights."""
    pinned, newer = "a" * 40, "b" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, source, file in (("base", llama, "model"), ("adapter", adapter, "adapter_model")):
        repository = tmp_path / f"models--team--{name}"
        shutil.copytree(source, repository / "snapshots" / pinned)
        later = repository / "snapshots" / newer
        changed_copy(source, later, f"{file}.safetensors", lambda tensors: {n: 2 * t for n, t in tensors.items()})
        (repository / "refs").mkdir()
        absent = repository / ".no_exist" / pinned  # how the cache remembers the files that a commit lacks
        absent.mkdir(parents=True)
        (absent / ("config.json" if name == "adapter" else "adapter_config.json")).touch()
        (repository / "refs" / "main").write_text(newer)
    description = describe_model("team/adapter", "team/base", {"team/adapter": pinned, "team/base": pinned})
    for tuning in ("model.lora=null", LORA):
        policy = load_policy(description, tiny.recipe_for("team/adapter", tuning), tiny.CPU)
        assert error(policy, with_peft(llama, adapter)) < 1e-5
    policy.save(tmp_path / "saved", policy.weights())
    assert describe_model(str(tmp_path / "saved")).revisions == {"team/base": pinned}


def save_classifier(folder):
    config = tiny.make_model("llama", num_labels=1).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def test_no_model_is_loaded_with_hub_kernels(llama, tmp_path, monkeypatch):
    """Some versions of transformers ask for hub kernels by default, and then only on a GPU."""
    asked, reward = [], LearnedReward(save_classifier(tmp_path), device="cpu")
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *a, **k: asked.append(use))
    policy_for(llama)
    reward(["a"], ["b"])
    assert asked == [False, False]


def test_a_reward_model_without_its_head_is_refused(tmp_path):
    def headless(tensors):
        return {name: tensor for name, tensor in tensors.items() if name != "score.weight"}

    folder = changed_copy(save_classifier(tmp_path / "whole"), tmp_path / "headless", "model.safetensors", headless)
    with pytest.raises(RewardError, match=r"no weights for score\.weight"):
        LearnedReward(folder, device="cpu")(["a"], ["b"])
