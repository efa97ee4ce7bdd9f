import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError
from llm_rl.policy.ops import fusion, output_layer
from llm_rl.policy.ops.attention import Layer, PackedAttention
from llm_rl.policy.packing import lay_out, plan_micro_batches
from llm_rl.policy.scorers import FAST_ARCHITECTURES, FastScorer, PlainScorer, choose_scorer
from tests import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def scored_in_micro_batches(scorer, rollouts, budget, temperature):
    scores = {}
    for indices in plan_micro_batches(rollouts, budget, 1, isinstance(scorer, FastScorer))[0]:
        logprobs = scorer(scorer.prepare([rollouts[i] for i in indices]), temperature)
        scores.update(zip(indices, logprobs.split([rollouts[i].trained_tokens for i in indices]), strict=True))
    return torch.cat([scores[index] for index in range(len(rollouts))])


def errors_against_naive(scorer, naive, rollouts, budget):
    expected = torch.cat(tiny.naive_logprobs(naive, rollouts, 0.7))
    actual = scored_in_micro_batches(scorer, rollouts, budget, 0.7).cpu()
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    gradients = tiny.gradient_of(actual @ weights, scorer.model), tiny.gradient_of(expected @ weights, naive)
    return tiny.relative_error(actual, expected), tiny.relative_error(*gradients)


def test_every_fast_architecture_has_a_parity_test():
    assert tiny.ARCHITECTURES.keys() >= FAST_ARCHITECTURES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("budget", [1000, 40], ids=["whole", "divided"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_and_gradients_are_those_of_a_padded_batch(model_folder, architecture, budget, device):
    folder = model_folder(architecture)
    scorer = tiny.policy_for(tiny.recipe_for(folder), Ranks(torch.device(device))).scorer
    assert isinstance(scorer, FastScorer if architecture in FAST_ARCHITECTURES else PlainScorer)
    assert max(errors_against_naive(scorer, tiny.load_naive(folder), tiny.make_rollouts(), budget)) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_parity_over_many_output_tiles_and_long_completions(monkeypatch, architecture):
    monkeypatch.setitem(output_layer.TILE_ELEMENTS, "cpu", 1)
    monkeypatch.setattr(tiny, "VOCABULARY", 300)
    scorer = choose_scorer(tiny.make_model(architecture), tiny.CPU)
    rollouts = tiny.make_rollouts(shape=[(300, (280, 3)), (4, (600,))])
    assert max(errors_against_naive(scorer, tiny.make_model(architecture), rollouts, 5000)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
def test_bf16_stays_near_fp32(model_folder, architecture, device):
    """On a GPU, this is the test of the flash-attention route."""
    folder = model_folder(architecture)
    scorer = tiny.policy_for(tiny.recipe_for(folder, "model.dtype=bfloat16"), Ranks(torch.device(device))).scorer
    assert isinstance(scorer, FastScorer)
    # Where every span is one token, flash attention has a route of its own for grouped heads.
    for rollouts in (tiny.make_rollouts(), tiny.make_rollouts(shape=[(1, (2, 2, 2, 2))] * 4)):
        logprobs, gradients = errors_against_naive(scorer, tiny.load_naive(folder), rollouts, 1000)
        assert logprobs < 0.02
        assert gradients < 0.06


def test_a_model_that_fails_the_start_up_check_is_demoted(caplog):
    model = tiny.make_model("llama")
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    scorer = choose_scorer(model, tiny.CPU)
    assert isinstance(scorer, PlainScorer)
    assert "plain path" in caplog.text
    assert max(errors_against_naive(scorer, model, tiny.make_rollouts(), 1000)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
def test_a_fast_path_with_a_wrong_backward_pass_is_demoted(llama, monkeypatch, caplog, lora, dtype, device):
    recipe = tiny.recipe_for(llama, f"model.lora={lora}", f"model.dtype={str(dtype).removeprefix('torch.')}")
    monkeypatch.setattr(fusion._Rotation, "backward", lambda ctx, query, key: (query, key, None, None))
    policy = tiny.policy_for(recipe, Ranks(torch.device(device)))
    assert isinstance(policy.scorer, PlainScorer)
    assert "backward pass" in caplog.text
    assert policy.trained_parameters()
    assert all(parameter.grad is None for parameter in policy.model.parameters())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("part", ["post_attention_layernorm", "mlp"])
def test_a_layer_without_a_backward_pass_is_refused_for_training_alone(part, device):
    model = tiny.make_model("llama").to(device)
    for layer in model.model.layers:  # as an inference kernel would
        layer.get_submodule(part).register_forward_hook(lambda module, inputs, output: output.detach())
    with pytest.raises(InputError, match=f"{part} passes no gradient"):
        choose_scorer(model, tiny.CPU)
    with torch.no_grad():
        assert isinstance(choose_scorer(model, tiny.CPU), FastScorer)


def test_attention_work_is_linear_in_the_group():
    def operations(group_size):
        layout = lay_out(tiny.make_rollouts(shape=[(10, (400, *[50] * (group_size - 1)))]))
        states = torch.randn(1, 1, len(layout.token_ids), 8)
        with FlopCounterMode(display=False) as counter:
            PackedAttention(layout.spans, states.device)(states, states, states, Layer(0, 1.0, None, softcap=30.0))
        return counter.get_total_flops()

    each = (operations(32) - operations(16)) / 16
    assert each == (operations(16) - operations(8)) / 8
    assert 0 < each <= 4 * 8 * 60 * 60  # a short completion does not pay for its long sibling


def test_no_logits_are_kept_for_the_backward_pass():
    scorer = choose_scorer(tiny.make_model("llama", vocab_size=4099), tiny.CPU)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(tuple(t.shape)) or t, lambda t: t):
        scorer(scorer.prepare(tiny.make_rollouts()), 1.0)
    assert {shape for shape in shapes if 4099 in shape} == {(4099, 128)}


@pytest.mark.cuda
def test_a_micro_batch_never_makes_the_host_wait(llama):
    scorer = tiny.policy_for(tiny.recipe_for(llama, "model.dtype=bfloat16"), Ranks(torch.device("cuda"))).scorer
    torch.cuda.set_sync_debug_mode("error")
    try:
        scorer(scorer.prepare(tiny.make_rollouts()), 1.0).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_long_sequences_attend_like_short_ones(model_folder, monkeypatch, architecture):
    policy, rollouts, results = tiny.policy_for(tiny.recipe_for(model_folder(architecture))), tiny.make_rollouts(), []
    for max_keys in (1024, 20, 0):
        monkeypatch.setattr("llm_rl.policy.ops.attention.MAX_KEYS", max_keys)
        logprobs = policy.scorer(policy.scorer.prepare(rollouts), 1.0)
        results.append({"logprobs": logprobs, **tiny.gradient_of(logprobs.sin().sum(), policy.model)})
    assert max(tiny.relative_error(result, results[-1]) for result in results) < 1e-5
