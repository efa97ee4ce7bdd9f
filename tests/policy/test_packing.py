from hypothesis import given
from hypothesis import strategies as st

from llm_rl.policy.packing import lay_out, plan_micro_batches
from tests import tiny
from tests.learner.masks import with_random_masks

shapes = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 60), min_size=1, max_size=8)), min_size=1)


@given(shapes, st.integers(0, 3))
def test_each_token_is_predicted_from_exactly_its_own_history(shape, prefix):
    rollouts = tiny.make_rollouts(shape=shape, prefix=prefix)
    layout = lay_out(rollouts, prefix)
    token_ids = [*rollouts[0].prompt_ids[:prefix], *layout.token_ids]
    histories = {row: [*span.prefix, *range(span.rows.start, row + 1)] for span in layout.spans for row in span.rows}
    expected = [[*r.prompt_ids, *r.episode.token_ids[:index]] for r in rollouts for index in range(r.trained_tokens)]
    assert [[token_ids[row] for row in histories[prefix + last]] for last in layout.predicting_rows] == expected
    assert all(layout.positions[row - prefix] == len(history) - 1 for row, history in histories.items())
    assert len(layout.token_ids) <= sum(prompt + sum(lengths) - len(lengths) for prompt, lengths in shape)


@given(shapes, st.integers(1, 300), st.integers(1, 5), st.booleans())
def test_a_plan_has_every_rollout_once_within_the_budget(shape, budget, ranks, packed):
    rollouts = tiny.make_rollouts(shape=shape)
    plan = plan_micro_batches(rollouts, budget, ranks, packed)
    assert len(plan) == ranks
    assert len({len(batches) for batches in plan}) == 1
    assert sorted(index for batches in plan for batch in batches for index in batch) == list(range(len(rollouts)))
    for batch in ([rollouts[i] for i in batch] for batches in plan for batch in batches if len(batch) > 1):
        padded = len(batch) * max(len(r.prompt_ids) + r.computed_positions for r in batch)
        assert (len(lay_out(batch).token_ids) if packed else padded) <= budget


def test_one_large_group_is_divided_over_ranks_and_micro_batches():
    plan = plan_micro_batches(tiny.make_rollouts(shape=[(100, [8000] * 16)]), 16_384, 4, packed=True)
    assert [[len(batch) for batch in batches] for batches in plan] == [[2, 2]] * 4


@given(shapes, st.integers(1, 300), st.booleans())
def test_tokens_that_the_policy_did_not_draw_count_against_the_budget(shape, budget, packed):
    rollouts = tiny.make_rollouts(shape=shape)
    masked = with_random_masks(rollouts)
    assert plan_micro_batches(masked, budget, 2, packed) == plan_micro_batches(rollouts, budget, 2, packed)
