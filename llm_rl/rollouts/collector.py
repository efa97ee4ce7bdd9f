"""From the position in the data to each step's scored groups, the same on every rank."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor
from transformers import TrainerState, set_seed

from llm_rl.distributed import interrupts
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import SamplerLost
from llm_rl.planning.run_plan import RunPlan
from llm_rl.records import Group, Row, ScoredGroup
from llm_rl.rewards.grader import rank_failures
from llm_rl.runs.checkpoints import Progress
from llm_rl.sampling.protocol import Request, Sampler, derive_seed

log = logging.getLogger(__name__)

_MAX_RESENDS = 3


@dataclass
class Batch:
    groups: list[ScoredGroup] = field(default_factory=list)
    """All that were sampled for the step."""
    trained: list[int] = field(default_factory=list)
    """Indices into `groups`."""
    probe: list[Group] = field(default_factory=list)
    """From the current weights, where the groups to train on may not be."""
    metrics: Row = field(default_factory=dict)


class Collector:
    """Each rank samples and scores a share of the prompts, when they are needed."""

    def __init__(
        self,
        plan: RunPlan,
        ranks: Ranks,
        sampler: Sampler,
        weights: Callable[[bool], Iterator[tuple[str, Tensor]]],
        progress: Progress,
    ) -> None:
        self._plan, self._config, self._ranks = plan, plan.recipe.sampling, ranks
        self._sampler, self._weights = sampler, weights
        self._next_position, self._to_repeat = progress.prompts_seen, list(progress.unfinished)
        self._version = self._slot = 0
        self._state = TrainerState(max_steps=plan.last_step(progress.step, progress.prompts_used))
        """What reward functions written for TRL are shown."""

    @property
    def position(self) -> tuple[int, list[int]]:
        """The next position in the data, and the earlier ones that no step has had yet."""
        return self._next_position, list(self._to_repeat)

    def advance_to(self, progress: Progress, last_step: int) -> None:
        """Gives the sampler the weights after `progress.step`."""
        self._version, self._slot, self._state.max_steps = progress.step, 0, last_step
        self._state.global_step, self._state.epoch = progress.step, progress.prompts_used / self._plan.train_size
        self._recovering(self._send_weights)

    def score(self, requests: list[Request]) -> list[ScoredGroup]:
        """Outside training, from the current weights."""
        self._seed_rewards("evaluation")
        return self._sample_and_score(requests)

    def grade_again(self, groups: list[Group], step: int) -> list[ScoredGroup]:
        """Collective. Scores the replies of an earlier evaluation, as the rewards would have at its step."""
        self._version = self._state.global_step = step
        self._seed_rewards("evaluation")
        return self._ranks.divided(self._grade, groups)

    def release_memory(self) -> None:
        self._sampler.release_memory()

    def next_batch(self) -> Batch:
        self._seed_rewards("training")
        config, batch = self._config, Batch()
        wanted, limit = config.prompts_per_step, config.prompts_per_step * (1 + config.max_refills)
        while (missing := wanted - len(batch.trained)) and len(batch.groups) < limit:
            prompts_per_kept = (len(batch.groups) + 1) / (len(batch.trained) + 1)
            for scored in self._take(min(math.ceil(missing * prompts_per_kept), limit - len(batch.groups))):
                if len(batch.trained) < wanted and not (config.drop_flat and scored.is_flat(config.drop_flat)):
                    batch.trained.append(len(batch.groups))
                batch.groups.append(scored)
        batch.groups = rank_failures(batch.groups)
        self.release_memory()
        if missing:
            log.warning(
                "Only %d of %d groups were mixed on '%s', and sampling.max_refills allows no more. Training on those.",
                len(batch.trained), len(batch.groups), config.drop_flat,
            )  # fmt: skip
        batch.metrics = {"sampled_groups": len(batch.groups), "trained_groups": len(batch.trained)}
        return batch

    def _take(self, count: int) -> list[ScoredGroup]:
        return self._sample_and_score(list(self._draw(count).values()))

    def _draw(self, count: int) -> dict[int, Request]:
        """By position in the data."""
        config, repeated = self._config, self._to_repeat[:count]
        del self._to_repeat[:count]
        new = range(self._next_position, self._next_position + count - len(repeated))
        positions, first_slot = [*repeated, *new], self._slot
        self._next_position, self._slot = new.stop, first_slot + count
        seeds = (derive_seed(self._plan.recipe.run.seed, self._version + 1, s) for s in range(first_slot, self._slot))
        return {
            position: Request(prompt, config.group_size, config.max_new_tokens, config.temperature, seed)
            for position, prompt, seed in zip(positions, self._plan.train_prompts(positions), seeds, strict=True)
        }

    def _sample_and_score(self, requests: list[Request]) -> list[ScoredGroup]:
        return self._ranks.divided(lambda share: self._grade(self._sampler.sample(share)), requests)

    def _grade(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        with interrupts.abandonable():
            return self._plan.grader.score(groups, self._state)

    def _seed_rewards(self, purpose: str) -> None:
        """Users' functions may draw from the global generators. Seeded by the step, they have no state to save."""
        set_seed(derive_seed(self._plan.recipe.run.seed, purpose, self._version, self._ranks.rank) % 2**32)

    def _send_weights(self) -> None:
        weights = self._weights(self._sampler.takes_merged)
        self._ranks.on_each(lambda: self._sampler.load_weights(weights, self._version), weights)

    def _recovering[T](self, action: Callable[[], T]) -> T:
        """Sending weights takes every rank, so a sampler that has lost them cannot help itself."""
        for _ in range(_MAX_RESENDS):
            try:
                return action()
            except SamplerLost as error:
                log.warning("%s", error)
            with suppress(SamplerLost):  # the next try will say so
                self._send_weights()
        return action()
