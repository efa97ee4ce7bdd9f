"""The collector in whole runs: replacing flat groups, and reporting outcomes to the prompt source."""

import statistics

import pytest

import llm_rl
import llm_rl.rollouts.collector
from llm_rl.data.prompt_source import FixedOrderSource
from tests import tiny
from tests.launching import read_lines
from tests.run_folders import prompts_by_step

ROWS = [{"prompt": f"item {number}", "easy": number % 2} for number in range(60)]
SETTINGS = ["data.holdout=null", "run.eval_every=0", "sampling.drop_flat=solved"]


def solved(completions, easy):
    """Easy groups are all right, and the others half right."""
    return [float(is_easy or index % 2) for index, is_easy in enumerate(easy)]


def test_flat_groups_are_replaced_and_the_reward_is_that_of_all(recipe):
    result = llm_rl.train(recipe, SETTINGS, rewards=[solved, tiny.digit_share], dataset=ROWS)
    for row in result.metrics:
        rollouts = read_lines(result.run_dir / "rollouts" / f"step-{row['step']}.jsonl")
        trained = [rollout for rollout in rollouts if rollout["advantage"] is not None]
        assert len(trained) == row["trained_groups"] * 4 == 16
        assert statistics.fmean(rollout["rewards"]["solved"] for rollout in trained) == 0.5
        assert row["scored_tokens"] == sum(rollout["tokens"] for rollout in trained)
        assert len(rollouts) == row["sampled_groups"] * 4
        assert row["reward"] == pytest.approx(statistics.fmean(rollout["reward"] for rollout in rollouts))
    assert statistics.fmean(row["reward/solved"] for row in result.metrics) > 0.65
    used = [prompt for prompts in prompts_by_step(result) for prompt in prompts]
    assert len(set(used[:60])) == len(used[:60]) > 24


@pytest.mark.parametrize("mixed", [0, 1])
def test_at_the_bound_it_trains_on_what_there_is_and_says_so(recipe, caplog, monkeypatch, mixed):
    monkeypatch.setattr(llm_rl.rollouts.collector.log, "handlers", [caplog.handler])
    rows = [{"prompt": f"item {number}", "easy": number >= mixed} for number in range(12)]
    (row,) = llm_rl.train(
        recipe, [*SETTINGS, "sampling.max_refills=2", "run.steps=1"], rewards=solved, dataset=rows
    ).metrics
    assert (row["sampled_groups"], row["trained_groups"], row["optimizer_steps"]) == (12, mixed, 2 * mixed)
    assert row["sampler_gap"] < 1e-4
    assert f"Only {mixed} of 12 groups" in caplog.text


def test_refills_count_toward_the_passes_over_the_data(recipe):
    result = llm_rl.train(
        recipe, [*SETTINGS, "run.steps=null", "optimizer.schedule=linear"], rewards=solved, dataset=ROWS
    )
    sampled = [row["sampled_groups"] for row in result.metrics]
    assert sum(sampled[:-1]) < 60 <= sum(sampled)
    assert result.checkpoint.name == f"step-{len(sampled)}"
    assert all(row["lr"] > 0 for row in result.metrics)


def test_the_prompt_source_observes_every_training_group_once_including_flat_ones(recipe, monkeypatch):
    observed = []
    monkeypatch.setattr(FixedOrderSource, "observe", lambda source, groups: observed.append(groups))
    result = llm_rl.train(recipe, ["sampling.drop_flat=solved", "run.steps=3"], rewards=solved, dataset=ROWS)
    assert result.evaluations
    assert [[scored.group.prompt.content for scored in groups] for groups in observed] == prompts_by_step(result)
    assert {scored.is_flat() for groups in observed for scored in groups} == {True, False}
