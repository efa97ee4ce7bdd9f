import pytest

from benchmarks.update import sample_groups, time_ours, time_trl
from tests import tiny


@pytest.mark.trl
def test_both_sides_of_the_benchmark_compute_the_same_gradient(llama):
    recipe = tiny.recipe_for(llama, "data.train=arithmetic", "optimizer.max_grad_norm=1")
    groups = sample_groups(recipe)
    ours, theirs = time_ours(recipe, groups, steps=1), time_trl(recipe, groups, 1, micro_batch=4, weights="float32")
    assert ours.first_grad_norm == pytest.approx(theirs.first_grad_norm, rel=1e-3)
