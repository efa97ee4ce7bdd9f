import math

import pytest

from llm_rl.config import MathRewardConfig
from llm_rl.records import Completion, Group, Prompt, rollouts_of
from llm_rl.scoring import Grader, build_rewards
from reward_models import RewardError
from tests import tiny

FOUR, TWO, UNKNOWN = tiny.PIECES.index("4"), tiny.PIECES.index("2"), tiny.VOCABULARY - 1


def score(rewards, *replies, columns=None):
    completions = [Completion(list(reply), [-4.0] * len(reply), reply[-1] != tiny.EOS) for reply in replies]
    group = Group(Prompt("q", [tiny.BOS], "42", columns or {}), completions, 0)
    return Grader(build_rewards(rewards), tiny.make_tokenizer()).score([group])[0]


def test_rewards_are_weighted_and_one_that_does_not_apply_adds_nothing():
    def sometimes(completions):
        return [0.25, None, math.nan]

    replies = [FOUR, TWO, tiny.EOS], [FOUR, TWO, tiny.EOS], [TWO, tiny.EOS]
    assert score([MathRewardConfig(weight=2), sometimes], *replies).rewards == [2.25, 2, 0]
    alone = score([sometimes], *replies)
    assert alone.rewards == [0.25, None, None]
    assert alone.flat


def test_a_function_sees_the_original_columns_and_the_math_reward_the_gold():
    def original(answer):
        return [text == "worked solution" for text in answer]

    scored = score([MathRewardConfig(), original], [FOUR, TWO, tiny.EOS], columns={"answer": "worked solution"})
    assert scored.scores == {"math": [1], "original": [1]}


def test_sampled_ids_reach_the_loss_unchanged_even_if_no_text_encodes_to_them(llama):
    def meddling(completion_ids):
        completion_ids[0].clear()
        return [0]

    sampled = [FOUR, tiny.BOS, UNKNOWN, TWO, tiny.EOS]
    scored = score([MathRewardConfig(), meddling], sampled)
    assert (scored.texts, scored.rewards) == (["42"], [1])
    learner, targets = tiny.learner_for(llama), []
    learner.policy.scorer.register_forward_pre_hook(lambda _, inputs: targets.append(inputs[0].targets.tolist()))
    assert learner.update(rollouts_of([scored.group], [[1.0]]), lr=1e-4).optimizer_steps == 1
    assert targets == [sampled]


@pytest.mark.parametrize("returned", [1.0, None, [], [1, 2], ["good"], [math.inf]])
def test_a_malformed_result_is_an_error_and_not_a_score(returned):
    with pytest.raises(RewardError, match="must return a list of 1 finite"):
        score([lambda **_: returned], [tiny.EOS])
