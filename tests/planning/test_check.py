import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import AutoConfig

from llm_rl.cli.main import main
from llm_rl.config.recipe_files import load_recipe, write_recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.distributed.sharding import Sharding
from llm_rl.errors import OutOfMemory
from llm_rl.planning.memory_estimate import GIB, MemoryEstimate
from llm_rl.planning.memory_settings import (
    fitted,
    fitted_recipe,
    host_shortage,
    refitted_recipe,
)
from llm_rl.planning.out_of_memory import explaining_out_of_memory
from llm_rl.planning.run_plan import plan_run
from llm_rl.policy.description import describe_model
from llm_rl.policy.scorers import choose_scorer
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
        estimate = fitted(MemoryEstimate.of(recipe, describe_model(large), "server", ranks, 1024))
        assert estimate.fits
        chosen.append(estimate.recipe.memory)
    assert [memory.activation_checkpointing for memory in chosen] == [False, False, True]
    assert chosen[0].micro_batch_tokens > chosen[1].micro_batch_tokens


def test_the_gpu_benchmarks_model_keeps_the_fastest_settings_on_80_gib(large):
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    AutoConfig.from_pretrained(large, **shape, tie_word_embeddings=True).save_pretrained(large)
    recipe = tiny.recipe_for(large, "model.dtype=auto", "sampling={max_new_tokens: 2000}")
    ranks = Ranks(torch.device("cuda"), assumed_memory=79 * GIB)
    estimate = fitted(MemoryEstimate.of(recipe, describe_model(large), "embedded", ranks, 2170))
    assert estimate.recipe.memory.model_dump() == {"micro_batch_tokens": 16384, "activation_checkpointing": False}
    assert estimate.peak / GIB == pytest.approx(53.8, rel=0.25)  # measured on an H100


@pytest.fixture
def check_dapo(large, tmp_path, capfd):
    """The shipped recipe on eight GPUs, with a local model of its shape and local data."""
    (tmp_path / "sums.jsonl").write_text(json.dumps({"prompt": "1 + 1", "answer": "2"}))
    local = [f"model.name={large}", f"data={{train: {tmp_path / 'sums.jsonl'}}}", f"run.dir={tmp_path / 'dapo'}"]

    def run(gib, *arguments):
        launch = ["--config_file", str(ROOT / "launch" / "zero3.yaml"), "--num_processes", "8"]
        capfd.readouterr()
        return main(["check", "dapo", *local, *launch, "--gpu-memory", str(gib), *arguments]), *capfd.readouterr()

    return run


def cache_and_demand(out):
    figures = re.search(r"cache holds ([\d,]+) tokens for a demand of ([\d,]+)", out).groups()
    return [int(figure.replace(",", "")) for figure in figures]


def test_the_sampler_takes_what_is_free_unless_it_is_given_a_share(check_dapo):
    (code, out, _), (fixed_code, fixed_out, _) = check_dapo(80), check_dapo(80, "sampling.memory_share=0.3")
    cache, demand = cache_and_demand(out)
    assert (code, fixed_code) == (0, 0)
    assert cache > 4 * cache_and_demand(fixed_out)[0] > 4 * 140_000
    assert demand == pytest.approx(256 * 8192, rel=0.01)
    assert "sampling.memory_share=null" in fixed_out


def test_on_40_gib_dapo_fits_and_is_told_how_to_get_more_cache(check_dapo):
    code, out, _ = check_dapo(40)
    assert (code, "sampling.tensor_parallel=2" in out) == (0, True)
    assert cache_and_demand(check_dapo(40, "sampling.tensor_parallel=2")[1])[0] > 4 * cache_and_demand(out)[0]
    code, _, err = check_dapo(40, "sampling.memory_share=0.3")
    assert code == 2
    assert re.search(r"sampling.memory_share=null +[\d.]+ GiB, fits", err)


@pytest.mark.slow
def test_every_change_that_is_said_to_fit_does_so_from_any_folder(check_dapo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = re.findall(r"\n  (.+?) +[\d.]+ GiB, fits", check_dapo(24)[2])
    assert any("zero3-offload.yaml" in change for change in changes)
    assert [check_dapo(24, *shlex.split(change))[0] for change in changes] == [0] * len(changes)
    # Eight does not divide this model's 28 heads.
    assert "tensor_parallel=8" not in check_dapo(20, "sampling.tensor_parallel=4")[2]


def test_errors_name_launch_configs_that_exist(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="FSDP") as refusal:
        Sharding.from_environment({"ACCELERATE_USE_FSDP": "true"}, 2)
    with pytest.raises(OutOfMemory) as shortage, explaining_out_of_memory("loading", recipe):
        raise MemoryError
    for error in (refusal, shortage):
        assert Path(re.search(r"\S+\.yaml", str(error.value))[0]).is_file()


def test_the_sampler_leaves_room_for_a_reward_model(check_dapo, large, tmp_path):
    judge = tmp_path / "judge"
    AutoConfig.from_pretrained(
        large, architectures=["Qwen2ForSequenceClassification"], num_labels=1, dtype="bfloat16"
    ).save_pretrained(judge)
    tiny.make_tokenizer().save_pretrained(judge)
    out = check_dapo(80, f"rewards=[{{type: math}}, {{type: model, name: {judge}}}]")[1]
    assert re.search(r"reward models +13\.\d", out)
    assert cache_and_demand(out)[0] < cache_and_demand(check_dapo(80)[1])[0] - 200_000


@pytest.mark.parametrize(("new_tokens", "share"), [(8192, 0.68), (64, 0.3)], ids=["all that is free", "all it can use"])
def test_a_run_gives_the_sampler_the_planned_share(recipe, large, new_tokens, share):
    sampling = f"sampling={{prompts_per_step: 128, group_size: 16, max_new_tokens: {new_tokens}}}"
    plan = plan_run(load_recipe(recipe, [f"model={{name: {large}}}", sampling, "algorithm.kl.coef=0"]))
    ranks = IdenticalRanks(torch.device("cuda"), size=8, sharding=Sharding(3), assumed_memory=80 * GIB)
    assert fitted_recipe(plan, "vllm", ranks).sampling.memory_share == share
    assert fitted_recipe(plan, "server", ranks).sampling.memory_share is None


class IdenticalRanks(Ranks):
    """One of several ranks that are all alike."""

    def gather(self, value):
        return [value] * self.size


@pytest.mark.cuda
def test_the_share_leaves_out_gpu_memory_that_is_already_in_use(large):
    recipe = tiny.recipe_for(large, "model={name: a, lora: {}}", "sampling={group_size: 64, max_new_tokens: 8192}")
    plan = SimpleNamespace(recipe=recipe, model=describe_model(large), longest_rollout=8400)
    ranks = Ranks(torch.device("cuda", 0))
    share = fitted_recipe(plan, "vllm", ranks).sampling.memory_share
    taken = torch.empty(ranks.memory_bytes // 10, dtype=torch.uint8, device="cuda")
    assert fitted_recipe(plan, "vllm", ranks).sampling.memory_share == pytest.approx(share - 0.1, abs=0.025)
    del taken


def test_check_plans_for_the_path_that_the_run_will_take(check, llama, tmp_path):
    assert re.search(r"fast path(.|\n)*micro_batch_tokens=2048", check()[1])
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "lm_head"])
    peft.get_peft_model(tiny.load_naive(llama), settings).save_pretrained(tmp_path / "adapter")
    out = check(f"model.name={tmp_path / 'adapter'}", "model.lora={rank: 4}")[1]
    assert re.search(r"plain path: its output layer has an adapter(.|\n)*micro_batch_tokens=1024", out)


@pytest.mark.parametrize(
    ("device", "budgets"), [("cpu", [2048, 1024]), pytest.param("cuda", [16384, 4096], marks=pytest.mark.cuda)]
)
def test_a_model_that_fails_the_start_up_check_gets_the_plain_paths_budget(llama, device, budgets):
    plan = SimpleNamespace(recipe=tiny.recipe_for(llama), model=describe_model(llama), longest_rollout=64)
    ranks = Ranks(torch.device(device))
    planned, policy = fitted_recipe(plan, "embedded", ranks), tiny.policy_for(plan.recipe, ranks)
    assert refitted_recipe(planned, plan, "embedded", ranks, policy) == planned
    model = tiny.make_model("llama").to(device)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    policy.scorer = choose_scorer(model, ranks)
    refitted = refitted_recipe(planned, plan, "embedded", ranks, policy)
    assert [plan.memory.micro_batch_tokens for plan in (planned, refitted)] == budgets


def test_offloading_more_than_the_host_holds_is_warned_of(large, monkeypatch):
    ranks = Ranks(torch.device("cuda"), size=8, on_this_machine=8, sharding=Sharding(3, True, True))
    estimate = MemoryEstimate.of(
        tiny.recipe_for(large, "model.dtype=bfloat16"), describe_model(large), "vllm", ranks, 1024
    )
    monkeypatch.setattr("llm_rl.planning.memory_settings.host_memory_bytes", lambda: 256 * GIB)
    assert host_shortage(estimate) is None
    monkeypatch.setattr("llm_rl.planning.memory_settings.host_memory_bytes", lambda: 128 * GIB)
    assert "142 GiB in this machine's 128 GiB" in host_shortage(estimate)
