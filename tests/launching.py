import json
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def launch(*command, ranks=2):
    """Runs a module under `accelerate launch` with the shipped ZeRO-2 config, and gives its standard output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", "launch/zero2.yaml"]
    options = ["--num_processes", str(ranks), "--main_process_port", str(port)]
    done = subprocess.run([*launcher, *options, "-m", *command], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
