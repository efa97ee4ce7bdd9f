import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.vllm  # only vLLM's environment has Triton
def test_the_triton_kernels_give_the_plain_numbers_in_the_interpreter():
    tests = ["tests/policy/test_fusion.py", "tests/sampling/test_graph_decoder.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.interpreted", "-m", "not cuda", *tests]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
