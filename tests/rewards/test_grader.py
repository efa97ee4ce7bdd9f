import asyncio
import math
from dataclasses import replace

import pytest

from llm_rl.config.schema import FormatRewardConfig, MathRewardConfig
from llm_rl.records import Episode, Group, rollouts_of
from llm_rl.rewards.building import build_rewards
from llm_rl.rewards.grader import Grader
from llm_rl.runs.rows import batch_summary, rollout_rows
from tests import tiny
from tests.rewards.grading import FOUR, RIGHT, TWO, UNKNOWN, WRONG, group_of, score


def test_rewards_are_weighted_and_one_that_does_not_apply_adds_nothing():
    def sometimes(completions):
        return [0.25, None, math.nan]

    (both,) = score([MathRewardConfig(weight=2), sometimes], group_of(RIGHT, RIGHT, WRONG))
    assert both.rewards == [2.25, 2, 0]
    assert [notes["extracted"] for notes in both.notes] == ["42", "42", "2"]
    (alone,) = score([sometimes], group_of(RIGHT, RIGHT, WRONG))
    assert alone.rewards == [0.25, None, None]
    assert alone.is_flat()


def test_a_function_sees_the_original_columns_and_the_math_reward_the_gold():
    def original(answer):
        return [text == "worked solution" for text in answer]

    (scored,) = score([MathRewardConfig(), original], group_of(RIGHT, answer="worked solution"))
    assert scored.scores == {"math": [1], "original": [1]}


def test_an_async_function_keeps_one_event_loop_and_can_log():
    loops = set()

    async def remote(completions, log_extra, log_metric, **_):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        log_extra("seen", completions)
        log_metric("calls", 3)
        return [len(text) for text in completions]

    for _ in range(2):
        (scored,) = score([remote], group_of(RIGHT, WRONG))
    assert (scored.rewards, scored.notes[1], scored.metrics[0], len(loops)) == ([2, 1], {"seen": "2"}, {"calls": 3}, 1)


def test_async_functions_run_together():
    started = []

    async def meets_the_other(completions, trainer_state):
        started.extend([] if trainer_state else [None])  # not in the trial before training
        while len(started) == 1:
            await asyncio.sleep(0.01)
        return [1] * len(completions)

    assert score([meets_the_other, meets_the_other], group_of(RIGHT), seconds=5)[0].rewards == [2]


def test_the_form_of_the_arguments_never_changes():
    def ends_well(completions):
        return [float(text[-1] == "2") for text in completions]

    grader = Grader(build_rewards([ends_well], 10), tiny.make_tokenizer(), [], 60)
    assert grader.score([group_of(RIGHT, [tiny.EOS])])[0].scores == {"ends_well": [1, None]}
    assert grader.score([group_of(RIGHT, [FOUR, tiny.EOS])])[0].rewards == [1, 0]


@pytest.mark.parametrize(
    "read", [lambda c: c[0]["content"], lambda c: c[-1].get("content"), lambda c: "".join(m["content"] for m in c)]
)
def test_a_function_that_hides_its_errors_still_gets_messages(read):
    def forgiving(completions):
        try:
            return [len(read(completion)) for completion in completions]
        except Exception:
            return [0] * len(completions)

    assert score([forgiving], group_of(RIGHT, WRONG))[0].rewards == [2, 1]


def verls(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": solution_str == ground_truth, "kind": data_source}


async def verls_async(solution_str, ground_truth, data_source, **_):
    return verls(data_source, solution_str, ground_truth)


@pytest.mark.parametrize(
    "function",
    [
        verls,
        verls_async,
        lambda completions, data_source: [verls(data_source[0], text, "42") for text in completions],
        lambda completions, data_source: {"score": [text == "42" for text in completions], "kind": data_source},
    ],
)
def test_verls_scores_work(function):
    (scored,) = score([function], group_of(RIGHT, WRONG, data_source="sums", reward_model={"ground_truth": "42"}))
    assert (scored.rewards, scored.notes) == ([1, 0], [{"kind": "sums"}] * 2)


def test_a_note_never_takes_the_place_of_another():
    def chatty(completions, log_extra):
        for name in ("error", "reward", "extracted"):
            log_extra(name, [{(1, 2): math.nan} if name == "reward" else math.nan] * len(completions))
        return [1] * len(completions)

    (scored,) = score([chatty, MathRewardConfig()], group_of(RIGHT))
    (row,) = rollout_rows([scored])
    assert (row["reward"], row["extracted"], "error" in row, scored.failures) == (2, "42", False, [None])
    assert (row["chatty/error"], row["chatty/reward"], row["chatty/extracted"]) == (None, "{(1, 2): nan}", None)


def test_a_function_written_for_conversations_works_on_text_prompts():
    def conversational(prompts, completions, **_):
        return [len(p[-1]["content"] + c[0]["content"]) for p, c in zip(prompts, completions, strict=True)]

    assert score([conversational], group_of(RIGHT, WRONG))[0].rewards == [3, 2]
    assert score([conversational], group_of([tiny.EOS], WRONG))[0].rewards == [1, 2]


@pytest.mark.parametrize("special", [False, True])
def test_reasoning_never_counts_even_if_the_template_opened_it_or_its_tags_are_special(special):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    opening, closing = tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    ideal = tokenizer.encode("2</think>answer: 42</s>", add_special_tokens=False)
    rewards = [MathRewardConfig(), FormatRewardConfig(format="line", reasoning=True)]
    opened = group_of(RIGHT, [FOUR, TWO, closing, *WRONG], ideal, prompt_ids=[tiny.END_OF_TURN, opening])
    mentioned = group_of(RIGHT, [opening, *RIGHT], prompt_ids=[opening, tiny.END_OF_TURN, TWO])
    assert [scored.rewards for scored in score(rewards, opened, mentioned, tokenizer=tokenizer)] == [[0, 0, 2], [1, 0]]


def test_sampled_ids_reach_the_loss_unchanged_even_if_no_text_encodes_to_them(llama):
    def meddling(completion_ids):
        completion_ids[0].clear()
        return [0] * len(completion_ids)

    sampled = [FOUR, tiny.BOS, UNKNOWN, TWO, tiny.EOS]
    (scored,) = score([MathRewardConfig(), meddling], group_of(sampled))
    assert (scored.texts, scored.rewards) == (["4\n2"], [0])
    learner, targets = tiny.learner_for(llama), []
    learner.policy.scorer.register_forward_pre_hook(lambda _, inputs: targets.append(inputs[0].targets.tolist()))
    assert learner.update(rollouts_of([scored.group], [[1.0]]), lr=1e-4).optimizer_steps == 1
    assert targets == [sampled]


def test_an_episode_with_undrawn_tokens_is_graded_after_a_prefill_and_only_drawn_tokens_are_counted():
    prompt = replace(group_of(RIGHT, prompt_ids=(tiny.BOS, FOUR)).prompt, prefill="4", prefill_tokens=1)
    episode = Episode([TWO, FOUR, tiny.EOS], [-4.0, -4.0], "end_token", mask=[True, False, True])
    (scored,) = score([MathRewardConfig()], Group(prompt, [episode], 0))
    assert scored.texts == ["424"]
    assert batch_summary([scored])["completion_tokens"] == 2
