import pytest
import torch
from transformers import AutoModelForSequenceClassification

from reward_models import FormatReward, LearnedReward, LengthPenalty, RewardError
from tests import tiny


@pytest.mark.parametrize(
    ("reply", "plain", "with_reasoning"),
    [
        (r"\boxed{1}", 1, 0),
        (r"<think>hm</think> \boxed{1}", 1, 1),
        (r"so <think>hm</think> \boxed{1}", 1, 0),
        (r"<think>a</think><think>b</think> \boxed{1}", 1, 0),
        (r"<think>\boxed{1}</think> 1", 0, 0),
        (r"<think>hm</think> \boxed{1} \boxed{2}", 0, 0),
        (r"<think>hm</think> \boxed{}", 0, 0),
    ],
)
def test_format(reply, plain, with_reasoning):
    conversation = [{"role": "assistant", "content": reply}]
    assert (FormatReward()([reply]), FormatReward(reasoning=True)([conversation])) == ([plain], [with_reasoning])


def test_the_length_penalty_is_soft():
    assert LengthPenalty(6, 10)([[0] * length for length in (1, 6, 7, 10, 12)]) == [0, 0, -0.25, -1, -1]


def save_classifier(folder, **config):
    model = AutoModelForSequenceClassification.from_config(tiny.make_model("llama", **config).config).eval()
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("pad_token_id", [None, tiny.EOS])
@pytest.mark.parametrize("labels", [1, 3])
def test_a_batched_classifier_scores_as_it_does_one_reply_at_a_time(tmp_path, labels, pad_token_id):
    model, replies = save_classifier(tmp_path, num_labels=labels, pad_token_id=pad_token_id), ["a", "b" * 30, "", "cc"]
    reward = LearnedReward(str(tmp_path), "LABEL_2" if labels > 1 else None, device="cpu")
    expected = []
    for reply in replies:
        ids = tiny.make_tokenizer().encode(f"<s>u:q<end>a:{reply}<end>", add_special_tokens=False)
        logits = model(torch.tensor([ids])).logits[0]
        expected.append((logits.softmax(0)[2] if labels > 1 else logits[0]).item())
    assert reward(["q"] * 4, replies) == pytest.approx(expected, abs=1e-4)
    assert len(reward(["q"], ["x" * 5000])) == 1  # longer than the model's context


def test_a_model_that_would_score_at_random_is_refused(tmp_path, llama):
    with pytest.raises(RewardError, match="not a sequence classifier"):
        LearnedReward(llama)
    save_classifier(tmp_path, num_labels=2)
    with pytest.raises(RewardError, match="LABEL_0, LABEL_1"):
        LearnedReward(str(tmp_path))
