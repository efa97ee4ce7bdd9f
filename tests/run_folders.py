"""Reading what a run left behind."""

from pathlib import Path

from safetensors.torch import load_file

from llm_rl.runs.folder import RunFolder
from tests.launching import read_lines


def repeatable(rows):
    """Without timings and memory."""
    return [{key: value for key, value in row.items() if not key.endswith(("_seconds", "_gib"))} for row in rows]


def masters(result, kind="master"):
    return load_file(result.checkpoint / "training" / f"{kind}.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def metrics(recipe):
    return read_lines(Path(recipe.run.dir, "metrics.jsonl"))


def saved_steps(recipe):
    return RunFolder(recipe.run.dir).checkpoint_steps()


def prompts_by_step(result):
    steps = (read_lines(result.run_dir / "rollouts" / f"step-{row['step']}.jsonl") for row in result.metrics)
    return [list({row["group"]: row["prompt"] for row in rows}.values()) for rows in steps]
