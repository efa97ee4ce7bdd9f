import peft
import pytest
import torch

from llm_rl import InputError
from tests import tiny

LORA = "model.lora={rank: 4}"


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(tiny.load_naive(base), adapter, is_trainable=True).eval()


def test_the_gradient_is_that_of_peft_on_a_padded_batch(llama, adapter):
    naive = with_peft(llama, adapter).get_base_model()
    rollouts, learner = tiny.make_rollouts(naive), tiny.learner_for(adapter, LORA)
    learner.update(rollouts, lr=1e-4)
    assert tiny.relative_error(tiny.applied_gradient(learner), tiny.naive_gradient(naive, rollouts)) < 1e-4


def test_the_reference_is_the_base_without_a_second_copy(llama):
    policy, rollouts = tiny.policy_for(tiny.recipe_for(llama, LORA)), tiny.make_rollouts()
    trained = policy.trained_parameters().keys()
    tiny.shake(policy)
    base, inputs = torch.cat(tiny.naive_logprobs(tiny.load_naive(llama), rollouts)), policy.scorer.prepare(rollouts)
    with policy.reference(policy.scorer) as reference:
        assert reference is policy.scorer
        assert tiny.relative_error(reference(inputs, 1.0), base) < 1e-5
    assert tiny.relative_error(policy.scorer(inputs, 1.0), base) > 0.01
    assert policy.trained_parameters().keys() == trained


@pytest.mark.parametrize("tuning", [LORA, "model.lora=null"])
def test_starting_from_an_adapter_the_reference_is_that_adapter(llama, adapter, tuning):
    rollouts, learner = tiny.make_rollouts(with_peft(llama, adapter)), tiny.learner_for(adapter, tuning)
    first, second = learner.update(rollouts, lr=1e-3), learner.update(rollouts, lr=1e-3)
    assert first.kl == 0
    assert first.sampler_gap < 1e-4
    assert second.kl > 1e-4


def test_one_seed_gives_one_starting_adapter(llama):
    a, b, c = (tiny.snapshot(tiny.learner_for(llama, LORA, f"run.seed={seed}")) for seed in (1, 1, 2))
    assert tiny.relative_error(a, b) == 0 < tiny.relative_error(a, c)


def test_a_continued_adapter_on_the_output_layer_is_trained(model_folder, tmp_path):
    base = tiny.load_naive(model_folder("qwen3"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "lm_head"]))
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    learner = tiny.learner_for(str(tmp_path), "model.lora={rank: 4}")
    learner.update(tiny.make_rollouts(), lr=1e-3)
    gradients = tiny.applied_gradient(learner)
    assert any("lm_head" in name and gradient.any() for name, gradient in gradients.items())


def test_settings_that_cannot_work_are_refused(llama, adapter):
    with pytest.raises(InputError, match=r"'lm_head' is no inner linear layer.*q_proj"):
        tiny.learner_for(llama, "model.lora={targets: [lm_head]}")
    with pytest.raises(InputError, match="has rank 4"):
        tiny.learner_for(adapter, "model.lora={rank: 8}")


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_merged_weights_are_a_plain_model_that_computes_the_same(model_folder, architecture):
    policy, rollouts = tiny.policy_for(tiny.recipe_for(model_folder(architecture), LORA)), tiny.make_rollouts()
    tiny.shake(policy)
    plain = tiny.load_naive(model_folder(architecture))
    plain.load_state_dict(dict(policy.weights(merged=True)))
    expected = policy.scorer(policy.scorer.prepare(rollouts), 1.0)
    assert tiny.relative_error(torch.cat(tiny.naive_logprobs(plain, rollouts)), expected) < 1e-5
