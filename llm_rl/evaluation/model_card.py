"""The README of an exported model: its scores, and how it was trained."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from llm_rl.config.recipe_files import yaml_text
from llm_rl.evaluation import wording
from llm_rl.evaluation.run_log import EvaluationLog
from llm_rl.evaluation.targets import Target
from llm_rl.runs.diagnosis import diagnose
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import Period, describe_changes, until

_HEADER = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [llm-rl, reinforcement-learning]"]
_ABOUT_THE_RECIPE = "Prompt the model as `data` describes. Rewards and data passed from Python replace the recipe's."


def model_card(target: Target) -> str:
    """Returns the card as Markdown, with the metadata header that the Hugging Face hub reads."""
    if target.run is None or target.step is None:
        return "\n".join(["---", *_HEADER, "---", "", "Exported by llm-rl from a folder outside any run.", ""])
    run = RunFolder(target.run)
    history = until(run.history(), target.step)
    base = run.start()["model"]["name"]
    header = _HEADER + [f"base_model: {json.dumps(base)}"] * (not Path(base).is_absolute())
    rewards = ", ".join(dict.fromkeys(name for period in history for name in period.rewards))
    lines = ["---", *header, "---", "", f"Fine-tuned with llm-rl for {target.step} steps, on the rewards: {rewards}."]
    for finding in diagnose([row for row in run.read("metrics") if row["step"] <= target.step]):
        lines += ["", f"Warning: {finding['problem']}"]
    return "\n".join([*lines, "", *_scores(EvaluationLog(run), target.step), "", *_recipe(history), ""])


def _scores(evaluations: EvaluationLog, step: int) -> Iterator[str]:
    yield "## Scores\n"
    if rows := [row for row in evaluations.rows() if row["step"] <= step]:
        metric = wording.common_metric(rows)
        last = rows[-1]
        yield f"{wording.title(last, metric)} (main reward: {last['main_reward']}). Step 0 is the starting model.\n"
        yield f"| Step | {metric} | 95% interval | Problems | Replies without a score |\n|---|---|---|---|---|"
    for row in rows:
        score = f"{wording.figure(row['score'], metric)} | {wording.interval(row, metric)}"
        yield f"| {row['step']} | {score} | {row['problems']} | {row['failed'] + row['unscored']} |"
    if comparison := evaluations.comparison(step):
        yield f"\n{wording.describe_change(comparison)}."
    if not rows or rows[-1]["step"] != step:
        yield f"\nThe run has no score for step {step}."


def _recipe(history: list[Period]) -> Iterator[str]:
    tree = history[0].recipe
    tree = tree | {"sampling": tree["sampling"] | {"servers": None}}  # addresses must not be published
    yield f"## Recipe\n\n{_ABOUT_THE_RECIPE}\n"
    yield _fenced(yaml_text(tree), "yaml")
    if changes := describe_changes(history):
        yield "\nThe run started with those settings, and was resumed with others:\n"
        yield _fenced("".join(f"{change}\n" for change in changes))


def _fenced(text: str, language: str = "") -> str:
    """Returns a Markdown code block whose fence is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
