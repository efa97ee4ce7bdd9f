"""The two sides of the sampling benchmark. Each draws completions as long as those of a given batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from benchmarks.sides import Batch, clock, peak_gib
from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.policy.description import compute_dtype, describe_model
from llm_rl.policy.model import load_policy
from llm_rl.sampling.backends import start_sampler
from llm_rl.sampling.protocol import Request, derive_seed

_WARM_UP_TOKENS = 4
# cuDNN is left out, because it would plan its kernel again for every length of the cache.
_DECODING_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def time_embedded(recipe: Recipe, batch: Batch) -> dict[str, Any]:
    """Returns the embedded sampler's seconds, tokens drawn and peak memory."""
    ranks = Ranks.join()
    endless = dataclasses.replace(describe_model(recipe.model.name), stop_ids=frozenset())
    sampler = start_sampler("embedded", load_policy(endless, recipe, ranks), recipe, ranks, batch.longest_rollout)
    rows = [(group.prompt, len(c.token_ids)) for group in batch.groups for c in group.episodes]

    def sample(limit: int) -> int:
        requests = [Request(p, 1, min(length, limit), 1.0, derive_seed(i)) for i, (p, length) in enumerate(rows)]
        return sum(len(episode.token_ids) for group in sampler.sample(requests) for episode in group.episodes)

    return _timed(sample, batch)


def time_generate(recipe: Recipe, batch: Batch) -> dict[str, Any]:
    """Returns the same for transformers' `generate`. It computes every row until the longest one has ended."""
    device = Ranks.join().device
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=compute_dtype(recipe.model, device))
    model.to(device).generation_config.eos_token_id = None
    prompts = [group.prompt.token_ids for group in batch.groups for _ in group.episodes]
    tokenizer = describe_model(recipe.model.name).tokenizer
    inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(device)

    def sample(limit: int) -> int:
        with torch.no_grad(), sdpa_kernel(_DECODING_KERNELS):
            output = model.generate(
                **inputs, do_sample=True, top_k=0, max_new_tokens=limit, pad_token_id=tokenizer.pad_token_id
            )
        return output.numel() - inputs["input_ids"].numel()

    return _timed(sample, batch)


def _timed(sample: Callable[[int], int], batch: Batch) -> dict[str, Any]:
    """`sample` takes a limit on the length, and returns the number of tokens that it drew."""
    sample(_WARM_UP_TOKENS)
    start = clock()
    tokens = sample(max(len(completion.token_ids) for group in batch.groups for completion in group.episodes))
    return {"seconds": round(clock() - start, 3), "tokens": tokens, "peak_gib": round(peak_gib(), 2)}
