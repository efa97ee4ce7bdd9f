"""Makes a model with random weights, and random rollouts. Speed depends only on their shapes."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.policy.description import describe_model
from llm_rl.policy.model import load_policy
from llm_rl.records import Episode, Group, Prompt, rollouts_of

_END = "<|endoftext|>"


@dataclass(frozen=True)
class Lengths:
    """The ranges from which the lengths of prompts and completions are drawn, uniformly."""

    prompt: tuple[int, int]
    completion: tuple[int, int]


def save_random_model(folder: str, shape: dict[str, Any]) -> None:
    """Saves a Qwen2 model with the config values in `shape`, and a tokenizer of three tokens."""
    torch.manual_seed(0)
    with Ranks.join().device:
        config = Qwen2Config(**shape, tie_word_embeddings=True, eos_token_id=0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    core = Tokenizer(models.BPE({_END: 0, "a": 1, "1": 2}, []))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token=_END).save_pretrained(folder)


@torch.no_grad()
def random_groups(recipe: Recipe, lengths: Lengths) -> list[Group]:
    """Returns one step's groups of random tokens. Their log-probabilities are the model's, as a sampler's would be."""
    description = describe_model(recipe.model.name)
    rng = random.Random(0)
    groups = []
    scorer = load_policy(description, recipe, Ranks.join()).scorer

    def tokens(ends: tuple[int, int]) -> list[int]:
        return rng.choices(range(1, description.config.vocab_size), k=rng.randint(*ends))

    for _ in range(recipe.sampling.prompts_per_step):
        completions = [Episode(tokens(lengths.completion), [], "end_token") for _ in range(recipe.sampling.group_size)]
        groups.append(Group(Prompt("", tokens(lengths.prompt)), completions, weight_version=0))
        rollouts = rollouts_of(groups[-1:], [[0.0] * len(completions)])
        logprobs = scorer(scorer.prepare(rollouts), 1.0).split([rollout.trained_tokens for rollout in rollouts])
        for completion, values in zip(completions, logprobs, strict=True):
            completion.logprobs.extend(values.tolist())
    return groups
