"""Runs on every rank under `accelerate launch`, and writes what it measured for test_zero.py to judge."""

import json
import math
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from llm_rl import InputError
from llm_rl.distributed.ranks import Ranks
from llm_rl.distributed.sharding import Sharding
from llm_rl.learner.engine import STATE_KINDS
from llm_rl.learner.update import Learner
from llm_rl.learner.zero import ZeroEngine
from llm_rl.policy import shards
from llm_rl.policy.shared_prefix import SharedPrefix
from tests import tiny
from tests.learner import masks

SMALL = "memory.micro_batch_tokens=40"
LORA = "model.lora={rank: 4}"
UNEVEN = [(9, (30, 29, 28)), (3, (2,))]
FIVE_PROMPTS = [(3, (12,))] * 5  # on two or three ranks, one ends with a filler


class AsIfLarge(Sharding):
    """DeepSpeed would keep a tiny model gathered. This makes it release and prefetch weights as a real model's."""

    def deepspeed_config(self, dtype, device, elements):
        config = super().deepspeed_config(dtype, device, min(elements, 40_000))
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        return config


MODES = {
    "1": Sharding(1),
    "2": Sharding(2),
    "3": AsIfLarge(3),
    "1 offload": Sharding(1, True),
    "2 offload": Sharding(2, True),
    "3 offload": Sharding(3, True, True),
}


def gradient_error(ranks, folder, *overrides, recompute=False, masked=False, **batch):
    """Returns the sharded gradient's error against a naive one-pass gradient, computed on this rank alone."""
    recipe = tiny.recipe_for(folder, SMALL, *overrides)
    alone = tiny.policy_for(recipe)
    naive = alone.model
    naive.set_attn_implementation("eager")
    rollouts = tiny.make_rollouts(naive, **batch)
    if masked:
        rollouts = masks.with_random_masks(rollouts)
    policy = tiny.policy_for(recipe, ranks)
    assert type(policy.scorer) is type(alone.scorer), "sharding must not cost a model its fast path"
    if recompute:
        policy.recompute_activations()
    learner = Learner(policy, recipe, ranks)
    assert isinstance(learner.engine, ZeroEngine)
    report = learner.update(rollouts, lr=1e-3)
    expected = (masks if masked else tiny).naive_gradient(naive, rollouts)
    norm = math.sqrt(sum(gradient.square().sum() for gradient in expected.values()))
    return max(tiny.relative_error(tiny.applied_gradient(learner), expected), abs(report.grad_norm / norm - 1))


@contextmanager
def always_sharing_a_prefix():
    with (
        patch("llm_rl.learner.micro_batches.prefix_worth_sharing", lambda rollouts, *_: rollouts[0].prompt_ids[:20]),
        patch("llm_rl.learner.micro_batches.SharedPrefix", wraps=SharedPrefix) as made,
    ):
        yield
    made.assert_called()


def gradient_errors(ranks, folders):
    errors = {name: gradient_error(ranks, folders[name]) for name in ("tied", "untied", "experts", "recurrent")}
    for name in ("tied", "untied"):
        errors[f"lora, {name}"] = gradient_error(ranks, folders[f"{name} adapter"], LORA)
    errors["merged adapter"] = gradient_error(ranks, folders["tied adapter"])
    errors["recomputed"] = gradient_error(ranks, folders["tied"], recompute=True)
    errors["lora, recomputed"] = gradient_error(ranks, folders["tied adapter"], LORA, recompute=True)
    errors["new lora, recomputed"] = gradient_error(ranks, folders["tied"], LORA, recompute=True)
    for position in (0, 5):  # the first, then the last, micro-batch holds the only signal
        batch = {"shape": [(9, (30,) * 6)], "advantages": [float(index == position) for index in range(6)]}
        errors[f"only signal in {position}"] = gradient_error(ranks, folders["tied"], **batch)
    lone = {"shape": UNEVEN, "advantages": [0, 0, 1, 0]}
    with always_sharing_a_prefix():
        prefixed = {"shape": FIVE_PROMPTS, "prefix": 20}
        errors["shared prefix, experts"] = gradient_error(ranks, folders["experts"], **prefixed)
        errors["shared prefix, recomputed"] = gradient_error(ranks, folders["tied"], recompute=True, **prefixed)
        errors["shared prefix, lora"] = gradient_error(ranks, folders["untied adapter"], LORA, **prefixed)
        errors["shared prefix, masked"] = gradient_error(ranks, folders["tied"], masked=True, **prefixed)
    errors["plain path, masked"] = gradient_error(ranks, folders["recurrent"], masked=True, shape=UNEVEN)
    errors["idle ranks"] = gradient_error(ranks, folders["tied"], "algorithm.kl.coef=0", **lone)
    return errors


def lopsided_error(ranks, folder):
    """The ranks have 3, 1 and 0 micro-batches."""
    plan = [[[0], [1], [2]], [[3], [], []], [[], [], []]][: ranks.size]
    with patch("llm_rl.learner.micro_batches.plan_micro_batches", lambda *_: plan):
        return gradient_error(ranks, folder, shape=UNEVEN)


def accumulation_error(ranks, folder):
    """Sixteen equal micro-batches on each rank, summed in bf16, would not give the gradient of one."""
    gradients = []
    for copies in (1, 16):
        learner = tiny.learner_for(folder, SMALL, "model.dtype=bfloat16", "algorithm.kl.coef=0", ranks=ranks)
        rollouts = tiny.make_rollouts(shape=[(1, (38,))])  # a longer prompt would be shared, and round differently
        learner.update(rollouts * copies * ranks.size, lr=1e-4)
        gradients.append(tiny.applied_gradient(learner))
    return tiny.relative_error(*gradients)


def non_finite_step_changes(ranks, folder, dtype):
    learner = tiny.learner_for(folder, SMALL, f"model.dtype={dtype}", ranks=ranks)
    learner.update(tiny.make_rollouts(), lr=1e-3)

    def state():
        weights = {name: tensor.clone() for name, tensor in learner.policy.weights()}
        return [weights, *(tiny.snapshot(learner, kind) for kind in STATE_KINDS)]

    before = state()
    report = learner.update(tiny.make_rollouts(shape=UNEVEN, advantages=[1, 1, 1, math.nan]), lr=1e-3)
    changes = sum(map(tiny.relative_error, state(), before))
    return [changes, report.skipped_steps, learner.update(tiny.make_rollouts(), lr=1e-3).optimizer_steps]


def several_steps(lora, dtype):
    algorithm = "algorithm={loss: {type: spo}, kl: {coef: 0.5}, epochs: 2, minibatches: 2}"
    return SMALL, algorithm, "optimizer.max_grad_norm=0.1", f"model.lora={lora}", f"model.dtype={dtype}"


def moments_after_a_restore(ranks, folder, settings, rollouts):
    learner = tiny.learner_for(folder, *settings, ranks=ranks)
    learner.update(rollouts, lr=1e-4)
    learner = tiny.restored(learner, tiny.learner_for(folder, *settings, ranks=ranks))
    learner.update(rollouts, lr=1e-4)
    return [moment.norm().item() for _, moment in learner.state("exp_avg")]


def method_errors(ranks, folder, method, lora="null", prefix=0):
    """Returns two errors after two updates: sharded against one process, and restored half-way against unbroken."""
    settings = SMALL, f"algorithm={{{method}, kl: {{target: 0.01}}, entropy_bonus: 0.01, minibatches: 2}}"
    settings += (f"model.lora={lora}",)
    rollouts = tiny.make_rollouts(tiny.load_naive(folder), UNEVEN, prefix=prefix)
    rollouts = [replace(rollout, reward=rollout.advantages[0]) for rollout in rollouts]
    alone, sharded = tiny.learner_for(folder, *settings), tiny.learner_for(folder, *settings, ranks=ranks)
    for learner in (alone, sharded):
        learner.update(rollouts, lr=1e-4)
    resumed = tiny.restored(sharded, tiny.learner_for(folder, *settings, ranks=ranks))
    for learner in (alone, sharded, resumed):
        learner.update(rollouts, lr=1e-4)
    alone, sharded, resumed = (tiny.snapshot(learner, "exp_avg") for learner in (alone, sharded, resumed))
    return [tiny.relative_error(sharded, alone), tiny.relative_error(resumed, sharded)]


def most_gathered(ranks, folder):
    """Returns the largest share of the weights that is gathered at once, after loading and while they are streamed."""
    policy, largest = tiny.policy_for(tiny.recipe_for(folder), ranks), 0
    parameters = list(policy.model.parameters())
    held = sum(parameter.numel() for parameter in (*parameters, *policy.frozen_copy.parameters()))
    with patch.object(shards, "BUCKET_ELEMENTS", 20_000):
        for _, tensor in policy.weights():
            largest = max(largest, tensor.untyped_storage().nbytes() // 4 + sum(p.numel() for p in parameters))
    return max(held, largest) / shards.count_elements(parameters)


def streamed_after_a_forward_pass(ranks, folder):
    """An update that ends with a forward pass leaves DeepSpeed prefetching for a backward pass that never comes."""
    learner = tiny.learner_for(folder, SMALL, "algorithm={loss: {type: adaptive_kl}, kl: {coef: 0}}", ranks=ranks)
    errors = []
    for advantages in ([1, -1, 1, -1], [1, -1, 1, -1], [0, 0, 0, 0], [1, -1, 1, -1]):
        learner.update(tiny.make_rollouts(shape=UNEVEN, advantages=advantages), lr=1e-3)
        streamed, masters = dict(learner.policy.weights()), tiny.snapshot(learner)
        errors.append(tiny.relative_error({name: streamed[name] for name in masters}, masters))
    return max(errors)


def start_errors(ranks, folder, *overrides):
    """Returns a bf16 run's errors against an fp32 run in one process: in its masters, its saved weights and its KL."""
    exact = {name: tensor.clone() for name, tensor in tiny.learner_for(folder, *overrides).weights_to_save()}
    learner = tiny.learner_for(folder, SMALL, "model.dtype=bfloat16", *overrides, ranks=ranks)
    masters, saved = tiny.snapshot(learner), {name: tensor.clone() for name, tensor in learner.weights_to_save()}
    precision = exact if learner.policy.adapter else {name: tensor.bfloat16() for name, tensor in exact.items()}
    kl = learner.update(tiny.make_rollouts(shape=[(4, (6, 9))]), lr=1e-4).kl
    return [
        tiny.relative_error(masters, {name: exact[name] for name in masters}),
        tiny.relative_error(saved, precision),
        kl,
    ]


def refusal(ranks, folder):
    try:
        tiny.policy_for(tiny.recipe_for(folder), ranks)
    except InputError as error:
        return str(error)


def measure(ranks, folders):
    """Returns all measurements. On three ranks, it skips the slow ones that do not depend on the number of ranks."""
    tied, results = folders["tied"], {"gradients": gradient_errors(ranks, folders)}
    results["gradients"]["bf16 accumulation"] = accumulation_error(ranks, tied)
    if ranks.size > 1:
        results["gradients"]["lopsided"] = lopsided_error(ranks, tied)
    rollouts = tiny.make_rollouts(tiny.load_naive(tied))
    for dtype in ("float32", "bfloat16"):
        for name, (folder, lora) in {"full": (tied, "null"), "lora": (folders["tied adapter"], "{rank: 4}")}.items():
            settings = several_steps(lora, dtype)
            results[f"moments/{name}/{dtype}"] = moments_after_a_restore(ranks, folder, settings, rollouts)
        results[f"non-finite/{dtype}"] = non_finite_step_changes(ranks, tied, dtype)
    if ranks.size < 3:
        results["small updates"] = tiny.small_update_error(tied, ranks)
    if ranks.size < 3 and not ranks.sharding.offload_optimizer:
        starts = ("experts", "multimodal", "untying adapter", "checkpoint")
        results["starts"] = {name: start_errors(ranks, folders[name]) for name in starts}
        results["starts"]["lora"] = start_errors(ranks, folders["tied adapter"], LORA)
    if ranks.size < 3 and ranks.sharding in (MODES["2"], MODES["3"]):
        critic = "advantage: {type: gae}"
        results["methods"] = {method: method_errors(ranks, tied, method) for method in (*tiny.FIRST_ORDER, critic)}
        results["methods"]["critic with lora"] = method_errors(ranks, tied, critic, "{rank: 4}")
        with always_sharing_a_prefix():
            results["methods"]["critic with a shared prefix"] = method_errors(ranks, tied, critic, prefix=20)
    if ranks.sharding.stage == 3:
        results["refusal"] = refusal(ranks, folders["one layer too many"])
        results["most gathered"] = most_gathered(ranks, tied)
        results["streamed"] = streamed_after_a_forward_pass(ranks, tied)
    return results


if __name__ == "__main__":
    folders, output, *modes = sys.argv[1:]
    ranks = Ranks.join()
    results = {mode: measure(replace(ranks, sharding=MODES[mode]), json.loads(folders)) for mode in modes}
    Path(output, f"{ranks.rank}.json").write_text(json.dumps(results))
