"""Running the worker that generates rows, and caching them on the disk, since some tasks take minutes."""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

import reward_models.gym
from llm_rl.data.gym import worker
from llm_rl.errors import InputError, briefly
from llm_rl.records import Row

log = logging.getLogger(__name__)


def generated_rows(name: str, request: dict[str, Any]) -> list[Row]:
    """Returns the rows, cached if possible. `request` holds `worker.generate`'s arguments; `name` is for messages."""
    asked = json.dumps(request, sort_keys=True, default=str)
    path = _cache_file(name, asked)
    with ExitStack() as stack:
        with suppress(OSError, ValueError):  # without a usable cache, the rows are generated again
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))  # one rank generates, and the others wait
            return json.loads(path.read_bytes())
        log.info("Generating %s problems of %s.", f"{request['size']:,}", name)
        rows = _run_worker(name, asked)
        with suppress(OSError):
            path.write_text(json.dumps(rows))
        return rows


def _cache_file(name: str, asked: str) -> Path:
    """Returns the path at which the rows are cached.

    The file's name is a hash of all that decides the rows: the request, Python, reasoning-gym and our code.
    """
    try:
        version = metadata.version("reasoning-gym")
    except metadata.PackageNotFoundError:
        raise InputError(
            f"{name} needs reasoning-gym. Install it with: pip install '.[reasoning-gym]' in llm-rl's folder"
        ) from None
    digest = hashlib.sha256(f"{asked} {sys.version_info[:2]} {version}".encode())
    for module in (worker, reward_models.gym):
        for source in sorted(Path(str(module.__file__)).parent.glob("*.py")):
            digest.update(source.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "llm-rl", "reasoning-gym")
    return folder / f"{digest.hexdigest()[:32]}.json"


def _run_worker(name: str, asked: str) -> list[Row]:
    done = subprocess.run(
        [sys.executable, "-P", "-W", "ignore", "-m", worker.__name__],
        input=asked,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode == 0:
        return [json.loads(line) for line in done.stdout.splitlines()]
    if done.returncode == 2:
        cause = done.stdout.splitlines()[-1]
    elif done.returncode == -signal.SIGALRM:
        cause = f"one problem took over {worker.SECONDS_PER_PROBLEM} s. Choose options that are easier to meet"
    else:
        last_line = done.stderr.strip().rpartition("\n")[2]
        cause = f"its generator ended with status {done.returncode}. {briefly(RuntimeError(last_line))}"
    raise InputError(f"Cannot generate {name}: {cause}.")
