"""Measures how quickly the service shows a long run, of 10,000 steps and a million rollouts.

    .venv/bin/python -m benchmarks.page

It needs Chromium on the PATH. The run grows by a step a second while the clients poll.
"""

import asyncio
import json
import math
import os
import random
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

from llm_rl.config.recipe_files import load_recipe, recipe_tree
from llm_rl.evaluation.scores import Scores
from llm_rl.records import Row
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import Period

STEPS, REPLIES, CLIENTS, SECONDS = 10_000, 100, 20, 15
_FIGURES = (
    "reward/math", "reward_errors", "truncated", "completion_tokens", "mean_length", "flat_groups", "entropy", "kl",
    "kl_old", "total_variation", "outside_band", "past_band", "grad_norm", "sampler_gap", "scored_tokens", "lr",
    "sync_seconds", "sample_seconds", "update_seconds", "peak_memory_gib", "step_seconds", "left_out",
    "with_advantage", "pass_rate",
)  # fmt: skip


def metrics_row(step: int) -> Row:
    return {"step": step, "reward": math.tanh(step / 3000)} | {key: random.random() / 10 for key in _FIGURES}


def write_run(path: Path, steps: int, replies: int, text: str) -> None:
    """Writes a run folder with a real run's layout and made-up figures."""
    folder = RunFolder(path)
    folder.begin({}, {}, Period(1, steps, recipe_tree(load_recipe("quickstart")), {"math": {}}, {}))
    shared = {"source": "made up", "prompt": "What is 6 * 7?", "answer": "42", "completion": text, "truncated": False}
    scores = ({"reward": n % 2, "rewards": {"math": n % 2}, "advantage": n % 2 - 0.5} for n in range(replies))
    rows = [{"group": n // 4, "tokens": 9} | shared | s for n, s in enumerate(scores)]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    summary = Scores.of(rows, "math").summary()
    (path / "rollouts").mkdir()
    for step in range(0, steps + 1, 50):
        folder.write_rollouts(f"eval-{step}", (row | {"token_ids": list(range(100))} for row in rows))
        folder.append("eval", {"step": step, "held_out": True, "reward": 0.5} | summary)
    for step in range(1, steps + 1):
        (path / "rollouts" / f"step-{step}.jsonl").write_text(lines)
        folder.append("metrics", metrics_row(step))


def seconds_to_open(url: str) -> float:
    """Returns how long the service's first visitor waits until the curves and rollouts are drawn."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(url)
        for drawn in ("polyline", ".group"):
            page.locator(drawn).first.wait_for()
        return time.perf_counter() - started


async def latencies(api: str, token: str, folder: RunFolder) -> list[float]:
    """Returns the seconds that each request took while many clients polled.

    Each client makes the page's requests and also asks for a random step's rollouts. It pauses a tenth as long as the
    page does.
    """
    seconds = []
    deadline = time.monotonic() + SECONDS

    async def poll() -> None:
        async with aiohttp.ClientSession(headers={"authorization": f"Bearer {token}"}, raise_for_status=True) as client:

            async def get(path: str) -> bytes:
                started = time.perf_counter()
                async with client.get(f"{api}/{path}") as response:
                    body = await response.read()
                seconds.append(time.perf_counter() - started)
                return body

            while time.monotonic() < deadline:
                run = f"runs/{json.loads(await get('runs'))['data'][0]['id']}"
                await get(run)
                await get(f"{run}/rollouts?step={random.randint(1, STEPS)}")
                await asyncio.sleep(0.15)

    async def grow() -> None:
        for step in range(STEPS + 1, STEPS + 1 + SECONDS):
            folder.append("metrics", metrics_row(step))
            await asyncio.sleep(1)

    await asyncio.gather(grow(), *(poll() for _ in range(CLIENTS)))
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_run(run := Path(name, "runs", "long"), STEPS, REPLIES, "Six sevens are 42. " * 20)
        command = [sys.executable, "-m", "llm_rl", "serve", "--port=0"]
        token = secrets.token_hex()
        environment = os.environ | {"LLM_RL_API_KEY": token}
        with subprocess.Popen(command, cwd=name, env=environment, stdout=subprocess.PIPE, text=True) as service:
            try:
                assert service.stdout
                url = service.stdout.readline().split()[-1]
                opening = seconds_to_open(f"{url}?token={token}")
                seconds = asyncio.run(latencies(f"{url}v1", token, RunFolder(run)))
            finally:
                service.terminate()
    median, tail = np.percentile(seconds, [50, 95]).round(3).tolist()
    print(json.dumps({"opening": round(opening, 2), "requests": len(seconds), "median": median, "95th": tail}))


if __name__ == "__main__":
    main()
