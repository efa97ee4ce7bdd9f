"""The real DeepSpeed on CPU ranks. One launch measures everything, because starting ranks is slow."""

import json

import pytest

from llm_rl import InputError
from llm_rl.learner.zero import wants_deepspeed
from tests import tiny
from tests.launching import launch
from tests.learner.zero_worker import several_steps

DEEPSPEED = pytest.mark.deepspeed


@pytest.fixture(scope="module", params=[2, 3], ids=["2 ranks", "3 ranks"])
def measured(request, model_folder, adapter, tmp_path_factory):
    output = tmp_path_factory.mktemp("zero")
    folders = [model_folder(architecture) for architecture in ("llama", "qwen3", "qwen3_moe")]
    launch("tests.learner.zero_worker", *folders, adapter, str(output), ranks=request.param)
    return [json.loads((output / f"{rank}.json").read_text()) for rank in range(request.param)]


@DEEPSPEED
def test_every_rank_holds_the_one_pass_gradient(measured):
    for results in measured:
        errors = {name: error for name, error in results.items() if name.startswith("gradient/")}
        assert len(errors) == 10
        assert max(errors.values()) < 1e-4, errors


@DEEPSPEED
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_several_steps_and_a_restore_match_one_process(measured, llama, adapter, tuning, dtype, tolerance):
    folder, lora = {"full": (llama, "null"), "lora": (adapter, "{rank: 4}")}[tuning]
    learner = tiny.learner_for(folder, *several_steps(lora, dtype))
    for _ in range(2):
        learner.update(tiny.make_rollouts(tiny.load_naive(llama)), lr=1e-4)
    expected = [moment.norm().item() for _, moment in learner.state("exp_avg")]
    assert all(results[f"moments/{tuning}/{dtype}"] == pytest.approx(expected, rel=tolerance) for results in measured)


@DEEPSPEED
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_non_finite_gradient_on_one_rank_changes_nothing_on_any(measured, dtype):
    assert [results[f"non-finite/{dtype}"] for results in measured] == [[0, 1, 1]] * len(measured)


@DEEPSPEED
def test_small_updates_survive_bf16_and_a_restore(measured):
    assert all(results["small updates"] < tiny.SMALL_UPDATE_TOLERANCE for results in measured)


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [
        ("ACCELERATE_USE_FSDP", "true", "FSDP"),
        ("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3", "ZeRO stage"),
        ("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu", "offload"),
    ],
)
def test_a_launch_that_cannot_be_honoured_is_refused(monkeypatch, variable, value, named):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=named):
        wants_deepspeed(tiny.CPU)
