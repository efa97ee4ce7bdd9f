import dataclasses
import math

import pytest
import torch

from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.engine import STATE_KINDS
from llm_rl.learner.schedule import learning_rate
from llm_rl.policy.devices import has_flash_attention
from llm_rl.policy.ops import output_layer
from tests import tiny

NO_KL = "algorithm.kl.coef=0"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture
def naive(llama):
    return tiny.load_naive(llama)


def count_passes(module):
    """Records, for each forward pass, whether it had gradients and how many tokens it scored."""
    passes = []
    module.register_forward_hook(lambda _, inputs, output: passes.append((torch.is_grad_enabled(), len(output))))
    return passes


@pytest.mark.parametrize("budget", [1, 45, 10_000])
@pytest.mark.parametrize("aggregation", ["token", "completion", "constant"])
def test_uneven_lengths_give_the_one_pass_gradient_at_any_budget(llama, naive, aggregation, budget):
    rollouts = tiny.make_rollouts(naive)
    learner = tiny.learner_for(llama, f"algorithm.aggregation={aggregation}", f"memory.micro_batch_tokens={budget}")
    report = learner.update(rollouts, lr=1e-3)
    denominators = {
        "token": None,
        "completion": lambda r: len(rollouts) * r.trained_tokens,
        "constant": lambda r: len(rollouts) * 8,
    }
    expected = tiny.naive_gradient(naive, rollouts, denominators[aggregation])
    assert tiny.relative_error(tiny.applied_gradient(learner), expected) < 1e-4
    assert report.grad_norm == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_working_in_slices_that_fit_the_cache_changes_no_gradient(tmp_path, monkeypatch, tied):
    monkeypatch.setitem(output_layer.TILE_ELEMENTS, "cpu", 1)
    folder = tiny.save_model(tmp_path, vocab_size=300, tie_word_embeddings=tied)
    naive = tiny.load_naive(folder)
    for name in ("_FORWARD_SCORES", "_BACKWARD_SCORES"):
        monkeypatch.setattr(f"llm_rl.policy.ops.short_attention.{name}", 1)
    rollouts, learner = tiny.make_rollouts(naive), tiny.learner_for(folder, "memory.micro_batch_tokens=90")
    learner.update(rollouts, lr=1e-3)
    assert tiny.relative_error(tiny.applied_gradient(learner), tiny.naive_gradient(naive, rollouts)) < 1e-4


def test_a_default_update_takes_its_devices_fast_paths(llama):
    learner = tiny.learner_for(llama, "model.dtype=bfloat16")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        learner.update(tiny.make_rollouts(), lr=1e-3)
    ran, model = {event.key for event in profile.key_averages()}, learner.policy.model
    assert ran >= {"_TiledLogProbs", "_Gate", "_Rotation"}
    if model.device.type == "cpu":
        assert ran >= {"_ShortAttention", "_Norm", "aten::embedding_sparse_backward"}
        assert learner.policy.scorer.output_layer.add_to_gradient
    elif has_flash_attention(model.device):
        assert any("varlen_attn" in name for name in ran)


@pytest.mark.parametrize("loss", ["clip", "spo"])
def test_epochs_and_minibatches_follow_a_textbook_loop(llama, naive, loss):
    rollouts, lr, coef = tiny.make_rollouts(naive), 3e-4, 0.5
    learner = tiny.learner_for(
        llama,
        f"algorithm={{loss: {{type: {loss}}}, kl: {{coef: {coef}}}, epochs: 2, minibatches: 3}}",
        "algorithm.loss." + ("cap=null" if loss == "spo" else "dual_clip=null"),
        "memory.micro_batch_tokens=50",
        "optimizer.max_grad_norm=0.5",
    )
    start = tiny.snapshot(learner)
    report = learner.update(rollouts, lr)

    optimizer = torch.optim.AdamW(naive.parameters(), lr, betas=(0.9, 0.99), weight_decay=0)
    parts = [rollouts[:3], rollouts[3:6], rollouts[6:]]
    olds = [torch.cat(tiny.naive_logprobs(naive, part)).detach() for part in parts]
    for part, old in [*zip(parts, olds, strict=True)] * 2:
        new = torch.cat(tiny.naive_logprobs(naive, part))
        ratio, advantages = (new - old).exp(), torch.tensor([a for r in part for a in r.advantages])
        if loss == "clip":
            objective = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        else:
            objective = ratio * advantages - advantages.abs() * (ratio - 1) ** 2 / 0.4
        optimizer.zero_grad()
        (coef * (ratio * (new - old)).detach() * new - objective).mean().backward()
        torch.nn.utils.clip_grad_norm_(naive.parameters(), 0.5)
        optimizer.step()

    moved = {name: value - start[name] for name, value in learner.state("master")}
    expected = {name: value.detach() - start[name] for name, value in naive.named_parameters()}
    assert tiny.relative_error(moved, expected) < 2e-3
    assert report.optimizer_steps == 6
    assert report.outside_band > 0.05


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe", "lfm2"])
def test_activation_checkpointing_changes_no_gradient(model_folder, architecture, lora, device):
    gradients, calls, ranks = [], [], Ranks(torch.device(device))
    for recompute in (False, True):
        learner = tiny.learner_for(model_folder(architecture), f"model.lora={lora}", NO_KL, ranks=ranks)
        if recompute:
            learner.policy.recompute_activations()
        tiny.shake(learner.policy)
        norm = next(m for name, m in learner.policy.model.named_modules() if ".1." in name and "Norm" in str(type(m)))
        passes = count_passes(norm)
        learner.update(tiny.make_rollouts(), lr=0)
        gradients.append(tiny.applied_gradient(learner))
        calls.append(len(passes))
    assert tiny.relative_error(*gradients) < 1e-5
    assert calls == [1, 2]


def test_only_later_minibatches_need_an_old_pass_and_the_reference_runs_once(llama):
    learner = tiny.learner_for(llama, "algorithm.epochs=2", "algorithm.minibatches=2")
    policy, reference = count_passes(learner.policy.scorer), count_passes(learner.policy.frozen_copy)
    learner.update(tiny.make_rollouts(shape=[(4, (3, 3)), (4, (5, 5))]), lr=1e-4)
    assert reference == [(False, 6), (False, 10)]
    assert policy == [(False, 10), (True, 6), (True, 10), (True, 6), (True, 10)]


def test_zero_advantages_are_skipped_but_stay_in_the_denominator(llama, naive):
    rollouts = tiny.make_rollouts(naive, [(4, (3, 5)), (6, (20, 20))], advantages=[1, -1, 0, 0])
    learner = tiny.learner_for(llama, NO_KL)
    passes = count_passes(learner.policy.scorer)
    assert learner.update(rollouts, lr=1e-4).kl is None
    assert learner.policy.frozen_copy is None
    assert passes == [(True, 8)]
    assert tiny.relative_error(tiny.applied_gradient(learner), tiny.naive_gradient(naive, rollouts)) < 1e-4


def test_a_flat_batch_takes_no_step_unless_there_is_a_kl_penalty(llama, naive):
    rollouts = tiny.make_rollouts(naive, [(4, (3, 5))], advantages=[0, 0])
    without, with_kl = tiny.learner_for(llama, NO_KL, "optimizer.weight_decay=0.1"), tiny.learner_for(llama)
    before = tiny.snapshot(without)
    report = without.update(rollouts, lr=1e-2)
    assert (report.optimizer_steps, report.scored_tokens) == (0, 8)
    assert tiny.relative_error(tiny.snapshot(without), before) == 0
    tiny.shake(with_kl.policy, 0.01)
    assert with_kl.update(rollouts, lr=1e-2).grad_norm > 0


def test_cut_off_completions_can_leave_the_loss_and_its_denominator(llama, naive):
    *finished, last = tiny.make_rollouts(naive)
    cut_off = dataclasses.replace(last, episode=dataclasses.replace(last.episode, stop_reason="length"))
    learner = tiny.learner_for(llama, "algorithm.mask_truncated=true")
    assert learner.update([cut_off], lr=1e-4).optimizer_steps == 0
    learner.update([*finished, cut_off], lr=1e-4)
    assert tiny.relative_error(tiny.applied_gradient(learner), tiny.naive_gradient(naive, finished)) < 1e-4


def test_the_final_eos_gets_gradient_although_it_is_the_pad_token(llama):
    learner = tiny.learner_for(llama)
    assert learner.policy.description.tokenizer.pad_token_id == tiny.EOS
    rollouts = tiny.make_rollouts(shape=[(5, (1,))], advantages=[1])
    scorer = learner.policy.scorer
    before = scorer(scorer.prepare(rollouts), 1.0).item()
    learner.update(rollouts, lr=1e-3)
    assert scorer(scorer.prepare(rollouts), 1.0).item() > before + 0.5


@pytest.mark.parametrize("device", DEVICES)
def test_small_updates_survive_bf16_and_a_restore(llama, device):
    assert tiny.small_update_error(llama, Ranks(torch.device(device))) < tiny.SMALL_UPDATE_TOLERANCE


def test_a_non_finite_step_changes_nothing_and_is_counted(llama):
    learner, good = tiny.learner_for(llama), tiny.make_rollouts()
    learner.update(good, lr=1e-3)
    before = [tiny.snapshot(learner, kind) for kind in STATE_KINDS]
    report = learner.update(tiny.make_rollouts(shape=[(3, (4, 4))], advantages=[1, math.nan]), lr=1e-3)
    assert (report.optimizer_steps, report.skipped_steps, learner.optimizer_steps) == (0, 1, 1)
    for kind, expected in zip(STATE_KINDS, before, strict=True):
        assert tiny.relative_error(tiny.snapshot(learner, kind), expected) == 0
    assert learner.update(good, lr=1e-3).optimizer_steps == 1


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_in_the_config_never_runs(model_folder, recompute):
    folder = model_folder("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    learner = tiny.learner_for(folder)
    if recompute:
        learner.policy.recompute_activations()
    report = learner.update(tiny.make_rollouts(tiny.load_naive(folder)), lr=1e-4)
    assert report.kl == 0
    assert report.sampler_gap < 1e-5


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_schedules(schedule, expected):
    recipe = tiny.recipe_for("any", f"optimizer={{lr: 1, warmup_steps: 2, schedule: {schedule}}}")
    assert [learning_rate(recipe, step, 5) for step in range(1, 6)] == pytest.approx(expected)
