import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from tests.forking import forked

ROOT = Path(__file__).parent.parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(*command, config="zero2", ranks=2, port=None, options=()):
    """Returns the command line that runs a module under `accelerate launch` with a shipped config."""
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", f"launch/{config}.yaml"]
    options = ["--num_processes", ranks, "--main_process_port", port or free_port(), *options]
    return [str(word) for word in (*accelerate, *options, "-m", *command)]


def launch(*command, fresh=False, **options):
    """Runs `launcher`'s command, and returns its standard output. It is forked, unless `fresh` is true."""
    with nullcontext() if fresh else forked():
        done = subprocess.run(launcher(*command, **options), cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-8000:]
    return done.stdout


@contextmanager
def running(command, log, fresh=False, **options):
    """Yields a process whose output goes to the file `log`. It and its descendants end with the block.

    A Python program is forked, unless `fresh` is true.
    """
    with open(log, "a") as output, nullcontext() if fresh else forked():
        process = psutil.Popen(command, cwd=ROOT, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        kill_tree(process)


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def wait_until(condition, seconds=180, process=None):
    """Returns the first true value of `condition()`. It fails after `seconds`, or once `process` has ended."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "timed out"
        assert process is None or process.poll() is None, "the process has ended"
        time.sleep(min(0.01 + waited / 20, 0.25))  # asking often would take the CPU from what is awaited
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_lines(path):
    """Returns the rows of a JSON Lines file, without a last line that is still being written."""
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]] if Path(path).exists() else []
