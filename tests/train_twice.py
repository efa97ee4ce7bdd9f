"""A user's script under `accelerate launch`: it trains, resumes, and still has its process group."""

import gc
import sys

import torch

import llm_rl
from llm_rl.sampling.vllm import sampler as vllm_sampler

if __name__ == "__main__":
    vllm_sampler.merges_adapter = lambda *_: False  # as on a GPU
    for steps in (1, 2):
        result = llm_rl.train(sys.argv[1], [*sys.argv[2:], f"run.steps={steps}"])
        assert len(result.metrics) == steps
        gc.collect()
        torch.distributed.barrier()
