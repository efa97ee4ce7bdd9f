import copy

import pytest
import torch

from llm_rl.policy.ops import output_layer
from llm_rl.policy.ops.fusion import fuse, unfuse
from llm_rl.policy.scorers import PlainScorer, choose_scorer
from tests import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# Nothing here is a power of two, so every kernel has to mask.
ODD = {"hidden_size": 120, "intermediate_size": 203, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 20}


def logits_and_gradient(model):
    token_ids = torch.randint(tiny.VOCABULARY, (3, 7), generator=torch.Generator().manual_seed(0)).to(model.device)
    positions = torch.arange(21, device=model.device).view(3, 7)
    logits = model(token_ids, position_ids=positions, attention_mask=torch.ones_like(token_ids)).logits
    return logits, tiny.gradient_of(logits.sin().sum(), model)


def saved_widths(model):
    """Returns the widths of the activations that are kept for the backward pass."""
    saved = {}

    def record(tensor):
        if tensor.numel() == 5 * tensor.shape[-1]:
            saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        model(torch.arange(5)[None])
    return [tensor.shape[-1] for tensor in saved.values()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "mlp_bias"), [("llama", False), ("llama", True), ("qwen3", False)])
def test_a_fused_model_gives_the_numbers_of_transformers_own_code(architecture, mlp_bias, device):
    plain, fused = (tiny.make_model(architecture, **ODD, mlp_bias=mlp_bias).to(device) for _ in range(2))
    fuse(fused)
    for actual, expected in zip(logits_and_gradient(fused), logits_and_gradient(plain), strict=True):
        assert tiny.relative_error(actual, expected) < 1e-5


def test_the_mlp_keeps_two_wide_tensors_in_place_of_four():
    model = tiny.make_model("llama", **ODD, num_hidden_layers=1)
    fuse(model)
    assert saved_widths(model).count(203) == 2
    unfuse(model)
    assert saved_widths(model).count(203) == 4


def test_a_sharded_weight_is_used_only_through_its_own_module():
    model, calls = tiny.make_model("llama"), []
    expected, down = logits_and_gradient(model)[1], model.model.layers[0].mlp.down_proj
    fuse(model)
    down.weight.ds_id = 0
    down.register_forward_hook(lambda *_: calls.append(1))
    assert tiny.relative_error(logits_and_gradient(model)[1], expected) < 1e-5
    assert calls == [1]


def test_a_deep_copy_uses_its_own_weights():
    model = tiny.make_model("llama")
    fuse(model)
    twin, expected = copy.deepcopy(model), logits_and_gradient(model)[0]
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(logits_and_gradient(twin)[0], expected)


def test_a_demoted_model_runs_transformers_own_code_again():
    model = tiny.make_model("llama")
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    assert isinstance(choose_scorer(model, tiny.CPU), PlainScorer)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("temperature", [0.05, 1])
def test_the_output_layer_is_a_log_softmax_over_uneven_tiles(monkeypatch, temperature, softcap, device):
    monkeypatch.setitem(output_layer.TILE_ELEMENTS, device, 6 * 2560)
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(5321, 16, device=device))
    hidden = torch.randn(6, 16, device=device, requires_grad=True)
    targets = torch.tensor([0, 2047, 2559, 2560, 5120, 5320], device=device)
    logits = hidden.double() @ weight.double().T
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    expected = (logits / temperature).log_softmax(1).gather(1, targets[:, None])[:, 0]
    actual = output_layer.OutputLayer(weight, softcap)(hidden, targets, temperature)
    assert tiny.relative_error(actual, expected) < 1e-5
    shares = torch.randn(6, device=device)
    gradients = (torch.autograd.grad((side * shares).sum(), [hidden, weight]) for side in (actual, expected))
    assert max(map(tiny.relative_error, *gradients)) < 1e-4
