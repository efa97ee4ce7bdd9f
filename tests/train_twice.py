"""A user's script under `accelerate launch`: it trains, resumes, and still has its process group."""

import gc
import sys

import torch

import llm_rl

if __name__ == "__main__":
    for steps in (1, 2):
        result = llm_rl.train(sys.argv[1], ["sampling.backend=vllm", f"run.steps={steps}"])
        assert len(result.metrics) == steps
        gc.collect()
        torch.distributed.barrier()
