import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import growth, score, steps
from benchmarks.contest import Settings, contest, gradient_difference
from benchmarks.floors import Ceilings, update_floor
from benchmarks.gpu import Benchmark, Scale
from benchmarks.sides import Batch, Timing, time_ours, time_trl
from benchmarks.synthetic import Lengths
from benchmarks.update import sample_groups
from llm_rl.config.recipe_files import load_recipe
from llm_rl.records import Episode, Group, Prompt
from tests import tiny

SMALL = Scale(
    model={
        "vocab_size": 300,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    prompts=4,
    group_size=4,
    spread=Lengths(prompt=(5, 9), completion=(3, 20)),
    long_prompts=Lengths(prompt=(30, 30), completion=(4, 4)),
    matrix_side=64,
)


@pytest.mark.trl
@pytest.mark.parametrize("flat", [0, 2])
def test_both_sides_of_the_benchmark_compute_the_same_gradient(llama, flat):
    recipe = tiny.recipe_for(llama, "data.train=arithmetic", "optimizer.max_grad_norm=1")
    batch = Batch(sample_groups(recipe), flat)
    ours, theirs = time_ours(recipe, batch, steps=1), time_trl(recipe, batch, 1, micro_batch=4, weights="float32")
    assert ours.first_grad_norm == pytest.approx(theirs.first_grad_norm, rel=1e-3)
    assert gradient_difference(ours, theirs) < 1e-3


@pytest.mark.trl
def test_the_gpu_benchmark_runs_at_a_small_size(tmp_path):
    benchmark = Benchmark(str(tmp_path), SMALL, [4], 1)
    rows = {row["row"]: row for row in json.loads(json.dumps(list(benchmark.rows())))}
    for name in ("no KL, flat groups", "KL, mixed groups", "long prompts"):
        assert rows[name]["gradient_difference"] < 0.05
        (ours,), (theirs,) = rows[name]["llm-rl"]["seconds"], rows[name]["trl"]["seconds"]
        assert rows[name]["speed_up"] == pytest.approx(theirs / ours, abs=0.006)

    sampling = rows["sampling"]
    lengths = [len(episode.token_ids) for group in benchmark.spread.groups for episode in group.episodes]
    assert [run["tokens"] for run in sampling["llm-rl"]] == [sum(lengths)] * 2
    assert sampling["generate"]["tokens"] == len(lengths) * max(lengths)
    ours = sum(run["seconds"] for run in sampling["llm-rl"]) / 2
    assert sampling["speed_up"] == pytest.approx(sampling["generate"]["seconds"] / ours, abs=0.006)
    assert rows["memory"]["tokens"] == 4 * benchmark.spread.longest_rollout
    assert rows["memory"]["llm-rl"]["peak_gib"] > 0


def test_the_next_fastest_settings_stand_in_for_those_that_do_not_fit():
    def isolate(work):
        if 16 in work.args[2:]:
            raise torch.OutOfMemoryError
        return Timing([3.0 if work.func is time_trl else 1.0], 1.0, 1.0, torch.ones(2).numpy())

    row = contest(isolate, None, Batch([]), [Settings("float32", size) for size in (16, 8, 4)], rounds=2)
    assert (row["trl_best"], row["trl"]["seconds"], row["speed_up"]) == (str(Settings("float32", 8)), [3, 3], 3)


def test_the_floor_counts_what_torch_counts_apart_from_masked_attention():
    model, group = tiny.make_model("llama"), Group(Prompt("", [3]), [Episode([4] * 10, [], "end_token")], 0)
    with FlopCounterMode(display=False) as counter:
        model(torch.full((1, 10), 4)).logits.sum().backward()
    masked = 3 * 4 * model.config.hidden_size * model.config.num_hidden_layers * 45
    floor = update_floor(model.config, [group], False, Ceilings(1, 1))
    assert floor == pytest.approx(counter.get_total_flops() - masked, rel=1e-4)


def test_the_growth_benchmark_times_the_model_on_replies_of_full_length(llama):
    row = growth.measure(tiny.recipe_for(llama, "data={train: arithmetic, eval: null}"))
    assert row["completion_tokens"] == 4 * 4 * 8
    assert 0 < row["outside_the_model"] < 1


@pytest.mark.parametrize(("target", "steps_taken"), [(0.0, 1), (2.0, 2)])
def test_the_race_to_a_score_ends_at_the_target_or_the_last_step(recipe, target, steps_taken):
    row = score.race_ours(load_recipe(recipe, ["run={steps: 2, eval_every: 0}"]), target)
    assert (len(row["scores"]), row["reached"]) == (steps_taken, target == 0)


@pytest.mark.trl
def test_the_step_benchmark_runs_at_a_small_size(llama):
    small = [f"model.name={llama}", "sampling.prompts_per_step=2", "sampling.max_new_tokens=16", "model.dtype=float32"]
    row = steps.contest(steps.workload("base", "arithmetic", small), 2, [Settings("float32", 8)], Ceilings(1e9, 1e9))
    for side in (row["llm-rl"], row["trl"]):
        assert len(side["steps"]) == 2
        assert 16 <= side["completion_tokens"] <= 256
