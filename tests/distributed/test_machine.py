"""A GPU that torch cannot use, a missing compiler, and what counts as memory."""

import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from llm_rl.cli.main import main
from llm_rl.config.recipe_files import write_recipe
from llm_rl.distributed import gpu_peak, machine
from llm_rl.distributed.ranks import Ranks, default_device
from llm_rl.policy import devices
from tests import tiny
from tests.launching import ROOT

CUDA = torch.device("cuda")
MIB = 2**20


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """A machine on which torch finds no GPU, and nvidia-smi prints what it is given."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(output):
        for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize("output", ["GPU 0: NVIDIA A100", "Failed to initialize NVML: Driver/library version mismatch"])
def test_a_gpu_that_torch_cannot_use_stops_a_run_but_not_an_estimate(recipe, nvidia_smi, tmp_path, capfd, output):
    nvidia_smi(output)
    write_recipe(recipe, path := tmp_path / "recipe.yaml")
    for command in ("train", "check"):
        assert main([command, str(path)]) == 2
        assert "ACCELERATE_USE_CPU=true" in capfd.readouterr().err
    assert not (tmp_path / "run").exists()
    assert main(["check", str(path), "--gpu-memory", "80"]) == 0


@pytest.mark.parametrize(
    ("output", "environment"),
    [
        ("GPU 0: NVIDIA A100", {"ACCELERATE_USE_CPU": "true"}),
        ("GPU 0: NVIDIA A100", {"CUDA_VISIBLE_DEVICES": ""}),
        ("No devices found.", {}),
    ],
)
def test_the_cpu_is_used_if_it_is_asked_for_or_there_is_no_gpu(nvidia_smi, monkeypatch, output, environment):
    nvidia_smi(output)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert default_device().type == "cpu"


@pytest.mark.cuda
def test_a_real_gpu_is_noticed_when_torch_cannot_use_it(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="has an NVIDIA GPU"):
        default_device()


@pytest.mark.parametrize("compiler", ["", "no-such-cc"])
def test_dropping_triton_for_want_of_a_compiler_is_said_once(tmp_path, monkeypatch, caplog, compiler):
    monkeypatch.setattr(devices, "has_flash_attention", lambda device: True)
    monkeypatch.setattr(devices, "_triton_runs", cache(devices._triton_runs.__wrapped__))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    assert not any(devices.has_triton(torch.device(name)) for name in ("cpu", "cuda", "cuda:0"))
    assert caplog.text.count("no C compiler") == 1


@pytest.mark.cuda
def test_a_model_on_a_gpu_without_a_compiler_says_so_as_it_loads(llama):
    load = f"from tests.tiny import *; policy_for(recipe_for({llama!r}), Ranks(torch.device('cuda')))"
    environment = os.environ | {"CC": "no-such-cc"}
    done = subprocess.run([sys.executable, "-c", load], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, "no C compiler" in done.stderr) == (0, True)


@pytest.fixture
def fresh_peak(monkeypatch):
    monkeypatch.setattr(gpu_peak, "_earlier_peak", 0)
    monkeypatch.setattr(gpu_peak, "_unmapped", 0)


@pytest.mark.usefixtures("fresh_peak")
def test_the_peak_is_the_larger_of_sampling_and_the_update_and_not_their_sum(monkeypatch):
    counted = [70]  # by torch, since its last reset: 20 of the trainer's, and vLLM's pool of 50

    def reset(device):
        del counted[:-1]

    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: max(counted))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", reset)
    peaks = []
    for update in (30, 55):
        gpu_peak.set_unmapped(CUDA, 50)
        counted += [70 + update, 70]
        gpu_peak.set_unmapped(CUDA, 0)
        peaks.append(Ranks(CUDA).peak_memory_bytes)
    assert peaks == [70, 75]


@pytest.mark.cuda
@pytest.mark.usefixtures("fresh_peak")
def test_unmapped_memory_is_left_out_of_torchs_own_count():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pool = torch.empty(500 * MIB, dtype=torch.uint8, device=CUDA)
    gpu_peak.set_unmapped(CUDA, pool.nbytes)
    torch.empty(700 * MIB, dtype=torch.uint8, device=CUDA)
    assert (Ranks(CUDA).peak_memory_bytes - before) / MIB == pytest.approx(700, abs=4)


def test_a_containers_memory_limit_is_the_memory_that_a_run_plans_for(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    (tmp_path / "memory.max").write_text("max\n")
    assert tiny.CPU.memory_bytes > 512 * MIB
    (tmp_path / "memory.max").write_text(f"{512 * MIB}\n")
    assert tiny.CPU.memory_bytes == 512 * MIB
