"""The real DeepSpeed. One launch measures everything, because starting ranks is slow."""

import json
import shutil
from functools import cache

import peft
import pytest

from llm_rl import InputError
from llm_rl.distributed.sharding import Sharding
from tests import tiny
from tests.launching import launch
from tests.learner.zero_worker import LORA, MODES, several_steps

DEEPSPEED = pytest.mark.deepspeed
LAUNCHES = {("cpu", 2): list(MODES), ("cpu", 3): ["1", "2", "3"], ("cuda", 1): list(MODES)}
CASES = [
    pytest.param((device, count, mode), id=f"{device} x {count}, ZeRO-{mode}", marks=[pytest.mark.cuda] * (count == 1))
    for (device, count), modes in LAUNCHES.items()
    for mode in modes
]


def starting_points(llama, folder):
    tiny.save_checkpoint(tiny.learner_for(llama, "model.dtype=bfloat16"), folder / "checkpoint")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    peft.get_peft_model(tiny.load_naive(llama), settings).save_pretrained(folder / "untying adapter")
    shortened = shutil.copytree(llama, folder / "one layer too many")
    tiny.make_model("llama", num_hidden_layers=1).config.save_pretrained(shortened)
    return {path.name: str(path) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def run_ranks(model_folder, adapter, tmp_path_factory):
    names = {"tied": "llama", "untied": "qwen3", "experts": "qwen3_moe", "recurrent": "mamba"}
    names["multimodal"] = "qwen3_5"
    folders = {name: model_folder(architecture) for name, architecture in names.items()}
    untied, policy = tmp_path_factory.mktemp("adapter"), tiny.policy_for(tiny.recipe_for(folders["untied"], LORA))
    tiny.shake(policy)
    policy.save(untied, policy.weights())
    folders |= {"tied adapter": adapter, "untied adapter": str(untied)}
    folders |= starting_points(folders["tied"], tmp_path_factory.mktemp("starts"))
    launched = set()

    @cache
    def run(device, count):
        assert (device, count) not in launched, "this launch has failed in an earlier test"
        launched.add((device, count))
        output = tmp_path_factory.mktemp("zero")
        with pytest.MonkeyPatch.context() as patch:
            if device == "cpu":
                patch.setenv("CUDA_VISIBLE_DEVICES", "")
            launch("tests.learner.zero_worker", json.dumps(folders), output, *LAUNCHES[device, count], ranks=count)
        return [json.loads((output / f"{rank}.json").read_text()) for rank in range(count)]

    return run


@pytest.fixture(params=CASES)
def measured(request, run_ranks):
    device, count, mode = request.param
    return [results[mode] for results in run_ranks(device, count)]


@DEEPSPEED
def test_every_rank_holds_the_one_pass_gradient(measured):
    for results in measured:
        assert len(results["gradients"]) >= 16
        assert max(results["gradients"].values()) < 1e-4, results["gradients"]


@DEEPSPEED
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.3)])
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
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", [("cpu", 2), pytest.param(("cuda", 1), marks=pytest.mark.cuda)], ids=str)
def test_small_updates_survive_bf16_and_a_restore(run_ranks, where, mode):
    assert all(results[mode]["small updates"] < tiny.SMALL_UPDATE_TOLERANCE for results in run_ranks(*where))


@DEEPSPEED
@pytest.mark.parametrize("mode", ["1", "2", "3"])
@pytest.mark.parametrize("where", [("cpu", 2), pytest.param(("cuda", 1), marks=pytest.mark.cuda)], ids=str)
def test_masters_start_exact_and_the_kl_at_zero(run_ranks, where, mode):
    for results in run_ranks(*where):
        assert list(results[mode]["starts"].values()) == [[0, 0, 0]] * 5, results[mode]["starts"]


@DEEPSPEED
def test_zero3_refuses_a_tensor_that_has_no_place_on_every_rank(run_ranks):
    assert all("has no place for 9 of its tensors" in results["3"]["refusal"] for results in run_ranks("cpu", 2))


@DEEPSPEED
@pytest.mark.parametrize("mode", ["2", "3"])
def test_every_first_order_method_matches_one_process_and_is_restored_exactly(run_ranks, mode):
    for results in run_ranks("cpu", 2):
        errors = results[mode]["methods"]
        assert len(errors) == 11
        assert all(alone < 2e-3 and restored == 0 for alone, restored in errors.values()), errors


@DEEPSPEED
def test_zero3_streams_its_weights_after_an_update_that_ends_in_a_forward_pass(run_ranks):
    assert all(results["3"]["streamed"] == 0 for results in run_ranks("cpu", 2))


@DEEPSPEED
def test_zero3_never_holds_the_whole_model(run_ranks):
    assert all(0 < results["3"]["most gathered"] < 0.2 for results in run_ranks("cpu", 2))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"USE_FSDP": "true"}, "FSDP"),
        ({"DEEPSPEED_CONFIG_FILE": "ds.json"}, "config file"),
        ({"DEEPSPEED_ZERO_STAGE": "4"}, "stage 4"),
        ({"DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "nvme"}, "anything but the CPU"),
        ({"DEEPSPEED_OFFLOAD_PARAM_DEVICE": "cpu"}, "below ZeRO stage 3"),
    ],
)
def test_a_launch_that_cannot_be_honoured_is_refused(settings, named):
    environment = {f"ACCELERATE_{key}": value for key, value in ({"USE_DEEPSPEED": "true"} | settings).items()}
    with pytest.raises(InputError, match=named):
        Sharding.from_environment(environment, ranks=2)


def test_a_plain_launch_shards_only_on_several_ranks():
    assert [Sharding.from_environment({}, ranks).stage for ranks in (1, 2)] == [0, 2]
