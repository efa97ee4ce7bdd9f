"""A pretrained model from the hub learns, with its own tokenizer and chat template."""

import pytest

import llm_rl

QUESTIONS = [{"prompt": f"What is {first} + {second}?"} for first in range(2, 8) for second in range(2, 7)]


def starts_with_a_digit(completions):
    return [float(reply[:1].isdigit()) for reply in completions]


@pytest.mark.hub
def test_smollm2_learns_to_start_its_reply_with_a_digit(tmp_path):
    recipe = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {"rank": 8}},
        "data": {"holdout": 0.15, "system_prompt": "Help."},  # shorter than the template's own
        "sampling": {"backend": "embedded", "prompts_per_step": 2, "group_size": 12, "max_new_tokens": 2},
        "algorithm": {"kl": {"coef": 0}},
        "optimizer": {"lr": 7e-4},
        "evaluation": {"temperature": 1, "samples": 8},
        "run": {"dir": str(tmp_path / "run"), "steps": 4, "eval_every": 4},
    }
    result = llm_rl.train(recipe, dataset=QUESTIONS, rewards=starts_with_a_digit)
    before, after = (row["score"] for row in result.evaluations)
    assert before < 0.35
    assert after > 0.6
    assert max(row["sampler_gap"] for row in result.metrics) < 1e-3
