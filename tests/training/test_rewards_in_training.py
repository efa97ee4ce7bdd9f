import json

import datasets
import pytest

import llm_rl
import reward_models
from llm_rl.config.recipe_files import load_recipe, shipped_recipes
from llm_rl.rewards.building import build_rewards
from tests import tiny
from tests.launching import read_lines

ROWS = [{"prompt": f"item {number}", "number": number} for number in range(8)]


@pytest.fixture
def recipe(llama, tmp_path):
    return tiny.recipe_for(llama, f"run={{dir: {tmp_path / 'run'}, steps: 4}}", "optimizer.lr=1e-3")


def test_a_failing_row_is_reported_and_the_run_goes_on(recipe, caplog):
    def picky(completions, number, trainer_state):
        assert trainer_state.max_steps == 4
        return [len(text) / (n - 5) + trainer_state.global_step for text, n in zip(completions, number, strict=True)]

    result = llm_rl.train(recipe, rewards=picky, dataset=ROWS)
    assert sum(row["reward_errors"] for row in result.metrics) == 0.5
    assert "dataset, row 6: The reward 'picky' raised ZeroDivisionError" in caplog.text
    rollouts = [row for path in result.run_dir.glob("rollouts/*") for row in read_lines(path)]
    assert {(row["source"], row["reward"], row["advantage"]) for row in rollouts if "error" in row} == {
        ("dataset, row 6", None, 0)
    }


def test_repeated_failures_stop_the_run_and_their_steps_are_not_spent(recipe):
    def service(completions, trainer_state):
        if broken and trainer_state.global_step >= 1:
            raise KeyError("refused")
        return tiny.digit_share(completions)

    broken = True
    with pytest.raises(llm_rl.TrainingError, match=r"(?s)3 steps in a row.*row \d.*refused.*Step 1 is saved"):
        llm_rl.train(recipe, ["run.steps=6"], rewards=service, dataset=ROWS)
    broken = False
    result = llm_rl.train(recipe, ["run.steps=6"], rewards=service, dataset=ROWS)
    assert [row["reward_errors"] for row in result.metrics] == [0] * 6


def test_a_short_run_whose_reward_never_worked_does_not_end_as_a_success(recipe):
    with pytest.raises(llm_rl.TrainingError, match="must return a list"):
        llm_rl.train(recipe, ["run.steps=1"], rewards=lambda completions: 1.0, dataset=ROWS)


def test_a_mixture_with_several_rewards_logs_each(recipe, tmp_path):
    (tmp_path / "a.csv").write_text("Task;Gold\nfirst;1\nsecond;2\n")
    (tmp_path / "b.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "third"}], "answer": 3}))
    mixture = f"data.train=[{{name: {tmp_path}/a.csv, prompt_column: task}}, {{name: {tmp_path}/b.jsonl, weight: 3}}]"
    rewards = "rewards=[{type: math}, {type: format, weight: 0.1}, {type: length, free_tokens: 4, weight: 0.5}]"
    result = llm_rl.train(recipe, [mixture, rewards, "run.steps=1", "sampling.prompts_per_step=40"])
    (metrics,), rollouts = result.metrics, read_lines(result.run_dir / "rollouts" / "step-1.jsonl")
    assert metrics["reward/length"] < 0
    parts = metrics["reward/math"] + 0.1 * metrics["reward/format"] + 0.5 * metrics["reward/length"]
    assert metrics["reward"] == pytest.approx(parts)
    assert 0.55 < sum(row["answer"] == "3" for row in rollouts) / len(rollouts) < 0.95
    assert {"prompt", "completion", "answer", "extracted", "reason", "rewards", "advantage"} <= rollouts[0].keys()
    assert load_recipe(result.run_dir / "recipe.yaml").data == load_recipe(recipe, [mixture]).data


@pytest.mark.parametrize("name", shipped_recipes())
def test_an_ideal_reply_to_each_shipped_recipe_gets_full_reward(name):
    recipe = load_recipe(name)
    asks_for_box = "boxed" in (recipe.data.system_prompt or "")
    reply = r"Six sevens are 42, so the answer is \boxed{42}." if asks_for_box else "6 * 7 = 42"
    for reward in build_rewards(recipe.rewards, recipe.sampling.max_new_tokens):
        scores = reward.function(
            prompts=["What is 6 * 7?"], completions=[reply], answer=["42"], completion_ids=[[0] * 9]
        )
        assert scores == [0 if reward.name == "length" else 1]  # a penalty gives 0 at best


@pytest.mark.hub
def test_a_classifier_from_the_hub_drives_a_step(recipe):
    reward = (
        "rewards=[{type: model, name: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}]"
    )
    (metrics,) = llm_rl.train(recipe, [reward, "run.steps=1"], dataset=ROWS).metrics
    assert 0 < metrics["reward"] < 1
    assert metrics["flat_groups"] == 0 < metrics["grad_norm"]


@pytest.mark.trl
@pytest.mark.parametrize("conversational", [False, True])
def test_trls_own_rewards_drive_a_step_unchanged(recipe, tmp_path, conversational):
    # A tokenizer in which single tokens spell what these rewards look for, so that a random model hits on them.
    spelled = tmp_path / "model"
    tiny.save_model(spelled, initializer_range=0.01)
    words = (spelled / "tokenizer.json").read_text()
    for letters, text in (("abcdefgh", "<think></think>"), ("ijklmnop", r"\boxed{7}")):
        for padding, letter in enumerate(letters):
            words = words.replace(f'"{letter}":', json.dumps(text + " " * padding) + ":")
    (spelled / "tokenizer.json").write_text(words)
    functions = [
        f"{{type: python, function: 'trl.rewards:{name}'}}" for name in ("accuracy_reward", "think_format_reward")
    ]
    row = {"prompt": [{"role": "user", "content": "q"}] if conversational else "q", "solution": "$7$"}
    settings = [
        f"model.name={spelled}",
        f"rewards=[{', '.join(functions)}]",
        "sampling.max_new_tokens=3",
        "run.steps=1",
    ]
    (metrics,) = llm_rl.train(recipe, [*settings, "sampling.group_size=16"], dataset=[row]).metrics
    assert 0 < metrics["reward/accuracy_reward"] < 1
    assert 0 < metrics["reward/think_format_reward"] < 1
    assert metrics["reward_errors"] == 0 < metrics["grad_norm"]


@pytest.mark.trl
def test_our_rewards_work_in_trl(llama, tmp_path):
    import trl

    rewards = [reward_models.math_reward, reward_models.FormatReward(), reward_models.LengthPenalty(2, 8)]
    options = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 8, "logging_steps": 1}
    trainer = trl.GRPOTrainer(
        model=llama,
        reward_funcs=rewards,
        args=trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, max_steps=1, save_strategy="no", **options),
        train_dataset=datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "q"}], "solution": "$7$"}]),
    )
    trainer.train()
    logged = trainer.state.log_history[0]
    assert logged["rewards/length/mean"] < 0 == logged["rewards/format/mean"] == logged["grader_timeouts"]
    assert 0 <= logged["rewards/math/mean"] <= 1
