"""Runs on every rank under `accelerate launch`, and writes what it measured for test_zero.py to judge."""

import json
import math
import sys
from pathlib import Path

from llm_rl.learner.engine import STATE_KINDS
from llm_rl.learner.zero import ZeroEngine
from llm_rl.policy.packing import plan_micro_batches
from llm_rl.ranks import Ranks
from tests import tiny

SMALL = "memory.micro_batch_tokens=40"
UNEVEN = [(9, (30, 29, 28)), (3, (2,))]


def gradient_error(ranks, folder, rollouts, *overrides):
    """Against a naive one-pass gradient, computed on this rank alone."""
    learner = tiny.learner_for(folder, SMALL, *overrides, ranks=ranks)
    assert isinstance(learner.engine, ZeroEngine)
    report = learner.update(rollouts, lr=1e-3)
    expected = tiny.naive_gradient(tiny.load_naive(folder), rollouts)
    norm = math.sqrt(sum(gradient.square().sum() for gradient in expected.values()))
    return max(tiny.relative_error(tiny.applied_gradient(learner), expected), abs(report.grad_norm / norm - 1))


def non_finite_step_changes(ranks, folder, dtype):
    learner = tiny.learner_for(folder, SMALL, f"model.dtype={dtype}", ranks=ranks)
    learner.update(tiny.make_rollouts(), lr=1e-3)

    def state():
        return [dict(learner.policy.weights()), *(tiny.snapshot(learner, kind) for kind in STATE_KINDS)]

    before = [{name: tensor.clone() for name, tensor in part.items()} for part in state()]
    report = learner.update(tiny.make_rollouts(shape=UNEVEN, advantages=[1, 1, 1, math.nan]), lr=1e-3)
    changes = sum(map(tiny.relative_error, state(), before))
    return [changes, report.skipped_steps, learner.update(tiny.make_rollouts(), lr=1e-3).optimizer_steps]


def main(tied, untied, experts, adapter, output):
    ranks, naive, results = Ranks.join(), tiny.load_naive(tied), {}
    for name, folder in {"tied": tied, "untied": untied, "experts": experts}.items():
        results[f"gradient/{name}"] = gradient_error(ranks, folder, tiny.make_rollouts(tiny.load_naive(folder)))
    for position in range(6):  # each micro-batch of each rank in turn holds the only signal
        advantages = [float(index == position) for index in range(6)]
        rollouts = tiny.make_rollouts(naive, [(9, (30,) * 6)], advantages)
        results[f"gradient/only signal in {position}"] = gradient_error(ranks, tied, rollouts)
    lone = tiny.make_rollouts(naive, UNEVEN, [0, 0, 1, 0])
    assert [] in plan_micro_batches(lone[2:3], 40, ranks.size, True)[-1]
    results["gradient/idle ranks"] = gradient_error(ranks, tied, lone, "algorithm.kl.coef=0")

    # Several steps with a KL penalty, a clipped gradient and LoRA, restored half-way.
    for name, (folder, lora) in {"full": (tied, "null"), "lora": (adapter, "{rank: 4}")}.items():
        for dtype in ("float32", "bfloat16"):
            learner = tiny.learner_for(folder, *several_steps(lora, dtype), ranks=ranks)
            learner.update(tiny.make_rollouts(naive), lr=1e-4)
            learner = tiny.restored(learner, tiny.learner_for(folder, *several_steps(lora, dtype), ranks=ranks))
            learner.update(tiny.make_rollouts(naive), lr=1e-4)
            results[f"moments/{name}/{dtype}"] = [v.norm().item() for _, v in learner.state("exp_avg")]

    for dtype in ("float32", "bfloat16"):
        results[f"non-finite/{dtype}"] = non_finite_step_changes(ranks, tied, dtype)
    results["small updates"] = tiny.small_update_error(tied, ranks)
    Path(output, f"{ranks.rank}.json").write_text(json.dumps(results))


def several_steps(lora, dtype):
    algorithm = "algorithm={loss: {type: spo}, kl: {coef: 0.5}, epochs: 2, minibatches: 2}"
    return SMALL, algorithm, "optimizer.max_grad_norm=0.1", f"model.lora={lora}", f"model.dtype={dtype}"


if __name__ == "__main__":
    main(*sys.argv[1:])
