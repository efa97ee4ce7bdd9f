import re

import pytest
import torch
from transformers import AutoConfig

from llm_rl.cli import main
from llm_rl.footprint import GIB, Footprint
from llm_rl.memory import fitted
from llm_rl.policy.description import describe_model
from llm_rl.ranks import Ranks
from llm_rl.recipe import write_recipe
from tests import tiny
from tests.launching import ROOT


@pytest.fixture
def check(recipe, tmp_path, capfd):
    write_recipe(recipe, tmp_path / "recipe.yaml")

    def run(*arguments):
        capfd.readouterr()
        return main(["check", str(tmp_path / "recipe.yaml"), *map(str, arguments)]), *capfd.readouterr()

    return run


def test_it_shows_a_rendered_prompt_and_the_memory_and_writes_nothing(check, tmp_path):
    code, out, _ = check()
    assert code == 0
    assert re.search(r"\| <s>u:item \d+<end>a:", out)
    assert all(word in out for word in ("digit_share", "weights", "optimizer", "activations", "reference", "cache"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "shown"),
    [
        ("single-gpu", "1 x cuda, no sharding"),
        ("zero2", "2 x cuda, ZeRO-2,"),
        ("zero3", "2 x cuda, ZeRO-3,"),
        ("zero3-offload", "2 x cuda, ZeRO-3 with offload"),
        ("multi-node", "16 x cuda, ZeRO-3,"),
    ],
)
def test_it_reads_the_shipped_launch_configs(check, config, shown):
    code, out, _ = check("--config_file", ROOT / "launch" / f"{config}.yaml", "--gpu-memory", 80)
    assert (code, shown in out) == (0, True)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("distributed_type: FSDP\nnum_processes: 2\nfsdp_config: {fsdp_version: 2}", "asks for FSDP"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: a.json}", "config file"),
        ("distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 3", "cannot share 3 processes"),
        ("model: {name: a}", "not an accelerate config"),
        ("", "not an accelerate config"),
    ],
)
def test_a_launch_config_that_will_not_work_is_refused(check, tmp_path, text, named):
    (tmp_path / "launch.yaml").write_text(text)
    code, _, err = check("--config_file", tmp_path / "launch.yaml")
    assert (code, named in err) == (2, True)


def test_a_reward_that_raises_is_found(check, tmp_path):
    (tmp_path / "broken.py").write_text("def score(completions): return 1 / 0")
    code, _, err = check(f"rewards.0.function={tmp_path / 'broken.py'}:score")
    assert (code, "ZeroDivisionError" in err) == (2, True)


def test_a_run_that_will_not_fit_is_told_what_would(check, large):
    settings = [f"model.name={large}", "model.dtype=auto", "sampling.backend=auto", "--gpu-memory", 80]
    code, out, err = check(*settings)
    assert (code, "7,615,616,512 parameters" in out) == (2, True)
    assert re.search(r"'model.lora=\{rank: 16\}' +[\d.]+ GiB, fits", err)
    assert check("model.lora={rank: 16}", *settings)[0] == 0
    assert check(*settings, "--config_file", ROOT / "launch" / "zero3.yaml", "--num_processes", 8)[0] == 0


def test_the_defaults_shrink_the_budget_and_then_recompute_as_memory_shrinks(large):
    recipe, chosen = tiny.recipe_for(large, "model={name: a, lora: {}}", "sampling.prompts_per_step=64"), []
    for gib in (200, 60, 24):
        ranks = Ranks(torch.device("cuda"), assumed_memory=gib * GIB)
        footprint = fitted(Footprint.of(recipe, describe_model(large), "server", ranks, 1024))
        assert footprint.fits
        chosen.append(footprint.recipe.memory)
    assert [memory.activation_checkpointing for memory in chosen] == [False, False, True]
    assert chosen[0].micro_batch_tokens > chosen[1].micro_batch_tokens


def test_the_gpu_benchmarks_model_keeps_the_fastest_settings_on_80_gib(large):
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    AutoConfig.from_pretrained(large, **shape, tie_word_embeddings=True).save_pretrained(large)
    recipe = tiny.recipe_for(large, "model.dtype=auto", "sampling={max_new_tokens: 2000}")
    ranks = Ranks(torch.device("cuda"), assumed_memory=79 * GIB)
    footprint = fitted(Footprint.of(recipe, describe_model(large), "embedded", ranks, 2170))
    assert footprint.recipe.memory.model_dump() == {"micro_batch_tokens": 16384, "activation_checkpointing": False}
    assert footprint.peak / GIB == pytest.approx(53.8, rel=0.25)  # measured on an H100
