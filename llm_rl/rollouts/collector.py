"""The collector, which samples and grades the groups that the scheduler asks for, on any back end."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor
from transformers import TrainerState, set_seed

from llm_rl.data.prompt_source import PromptState, TakenPrompt
from llm_rl.distributed import interrupts
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import SamplerLost
from llm_rl.evaluation.eval_requests import evaluation_requests
from llm_rl.planning.run_plan import RunPlan
from llm_rl.records import Group, Prompt, Row, ScoredGroup
from llm_rl.rewards.grader import rank_failures
from llm_rl.rollouts.batch_source import Batch, BatchSource
from llm_rl.rollouts.scheduling import Round, Scheduler
from llm_rl.runs.checkpoints import Progress
from llm_rl.runs.rows import mean
from llm_rl.sampling.gap import probe_request
from llm_rl.sampling.protocol import Request, Sampler, Ticket, derive_seed

log = logging.getLogger(__name__)

_MAX_RESENDS = 3


@dataclass
class _Pending:
    """A group that has been requested. Every rank has the request, but only the rank that samples it has the rest."""

    request: Request
    ticket: Ticket | None = None
    group: Group | None = None
    scored: ScoredGroup | None = None


class Collector(BatchSource):
    """The `BatchSource` that samples from the policy.

    With a sampler in each rank, every rank samples and grades a share of the groups. With a remote sampler, the main
    rank does it all: it grades groups as they finish, and has the next step's prompts sampled during the update.
    """

    def __init__(
        self,
        plan: RunPlan,
        ranks: Ranks,
        sampler: Sampler,
        weights: Callable[[bool], Iterator[tuple[str, Tensor]]],
        progress: Progress,
    ) -> None:
        """`weights` is `Policy.weights`, and `progress` is where the run starts or resumes."""
        self._plan = plan
        self._config = config = plan.recipe.sampling
        self._ranks = ranks
        self._sampler = sampler
        self._weights = weights
        self._prompts = plan.prompt_source(progress)
        # A sampler in the ranks cannot work during the update, so it gains nothing from sampling ahead.
        self._max_staleness = config.max_staleness if sampler.is_remote else 0
        self._scheduler = Scheduler(config.prompts_per_step, config.max_refills, self._max_staleness)
        self._pending: dict[int, _Pending] = {}
        """The training groups in flight, by position in the data."""
        self._version = 0
        self._requests_in_step = 0
        self._waited_seconds = 0.0
        self._trainer_state = TrainerState(max_steps=plan.last_step(progress.step, progress.prompts_used))
        """Reward functions written for TRL may ask for this."""

    def advance_to(self, progress: Progress, last_step: int) -> None:
        self._version = self._trainer_state.global_step = progress.step
        self._trainer_state.max_steps = last_step
        self._trainer_state.epoch = progress.prompts_used / self._plan.train_size
        self._requests_in_step = 0
        self._recovering(self._send_weights)

    def next_batch(self) -> Batch:
        self._seed_rewards("training")
        self._waited_seconds = 0.0
        probe_tickets = self._submit_probe()
        groups = rank_failures(self._collect_step())
        self._prompts.observe(groups)
        probe = self._take_probe(probe_tickets)
        self.release_memory()
        trained = self._scheduler.trained
        if self._scheduler.missing:
            log.warning(
                "Only %d of %d groups were mixed on '%s', and sampling.max_refills allows no more. Training on those.",
                len(trained), len(groups), self._config.drop_flat,
            )  # fmt: skip
        return Batch(groups, trained, probe, self._metrics(groups, trained))

    def score_held_out(self) -> list[ScoredGroup]:
        self._seed_rewards("evaluation")
        requests = evaluation_requests(self._plan.eval_prompts, self._plan.recipe)
        pending = dict(enumerate(map(_Pending, requests)))
        return list(self._collect(Round.of_all(len(pending)), pending).values())

    def release_memory(self) -> None:
        self._sampler.release_memory()

    def state_dict(self) -> PromptState:
        in_flight = self._scheduler.in_flight
        return self._prompts.state_dict(TakenPrompt(at, self._pending[at].request.prompt) for at in in_flight)

    def grade_again(self, groups: list[Group], step: int) -> list[ScoredGroup]:
        """Grades an earlier evaluation's replies, as the rewards would at `step`. Collective: call it on all ranks."""
        self._version = self._trainer_state.global_step = step
        self._seed_rewards("evaluation")
        return self._ranks.divided(self._grade, groups)

    def _collect_step(self) -> list[ScoredGroup]:
        """Returns all the groups of one step, including those that are dropped for being flat."""
        scheduler = self._scheduler
        drop_flat = self._config.drop_flat
        groups = []
        scheduler.begin_step(self._version, is_last=self._version + 1 >= self._trainer_state.max_steps)
        while scheduler.needs_groups:
            taken = self._prompts.take(scheduler.prompts_to_request)
            new = {each.position: _Pending(self._training_request(each.prompt)) for each in taken}
            self._pending |= new
            for position, scored in self._collect(scheduler.begin_round(list(new)), self._pending).items():
                del self._pending[position]
                scheduler.accept(position, is_usable=not (drop_flat and scored.is_flat(drop_flat)))
                groups.append(scored)
        scheduler.end_step()
        return groups

    def _training_request(self, prompt: Prompt) -> Request:
        config = self._config
        seed = derive_seed(self._plan.recipe.run.seed, self._version + 1, self._requests_in_step)
        self._requests_in_step += 1
        # Older groups go first, and all come after evaluations and probes, whose priority is 0.
        priority = self._version + 1
        settings = config.group_size, config.max_new_tokens, config.temperature
        return Request(prompt, *settings, seed, stop=tuple(config.stop), priority=priority)

    def _collect(self, this_round: Round, pending: Mapping[int, _Pending]) -> dict[int, ScoredGroup]:
        """Returns the groups that the round takes, by position and oldest first. Collective: call it on all ranks."""
        share = this_round.share(self._ranks.rank, 1 if self._sampler.is_remote else self._ranks.size)
        shares = self._recovering(lambda: self._ranks.on_each(lambda: self._sample_and_grade(share, pending)))
        taken = {position: scored for each in shares for position, scored in each.items()}
        return {position: taken[position] for position in this_round.positions if position in taken}

    def _sample_and_grade(self, share: Round, pending: Mapping[int, _Pending]) -> dict[int, ScoredGroup]:
        """Completes this rank's share of a round. After a failure, calling it again goes on where it stopped."""
        own = {position: pending[position] for position in share.positions}
        for each in own.values():
            if each.ticket is None:
                each.ticket = self._sampler.submit(each.request)
        # Grading would hold up a sampler in this process, so that one finishes first. A remote one is not waited for
        # yet, because the groups that it finished during the update may be enough.
        self._receive(own.values(), at_least=0 if self._sampler.is_remote else len(own))
        while True:
            finished = {position: each.group for position, each in own.items() if each.group}
            graded = {position: each.scored for position, each in own.items() if each.scored}
            if share.is_complete(graded):
                return graded
            if ready := [at for at in share.choose(finished, graded) if at in finished and at not in graded]:
                for position, scored in zip(ready, self._grade([finished[at] for at in ready]), strict=True):
                    own[position].scored = scored
            else:
                self._receive(own.values(), at_least=1)

    def _receive(self, pending: Collection[_Pending], at_least: int) -> None:
        """Waits for `at_least` of the groups that are still being sampled, and stores all that have finished."""
        awaited = {each.ticket: each for each in pending if each.ticket is not None and not each.group}
        for ticket, group in self._take_finished(awaited, at_least).items():
            awaited[ticket].group = group

    def _take_finished(self, tickets: Collection[Ticket], at_least: int) -> dict[Ticket, Group]:
        started = time.perf_counter()
        try:
            return self._sampler.take_finished(tickets, at_least)
        finally:
            self._waited_seconds += time.perf_counter() - started

    def _submit_probe(self) -> list[Ticket]:
        """Asks for fresh samples to measure the sampler gap on, if the step's own groups may be stale."""
        if not (self._max_staleness and self._ranks.is_main):
            return []
        return self._sampler.submit_to_each(probe_request(self._prompts.peek(), self._config, self._version))

    def _take_probe(self, tickets: list[Ticket]) -> list[Group]:
        def take() -> list[Group]:
            return list(self._take_finished(tickets, at_least=len(tickets)).values())

        return self._recovering(lambda: self._ranks.on_main(take)) if self._max_staleness else []

    def _metrics(self, groups: list[ScoredGroup], trained: list[int]) -> Row:
        metrics: Row = {"sampled_groups": len(groups), "trained_groups": len(trained)}
        if self._sampler.is_remote:
            staleness = [self._version - groups[index].group.weight_version for index in trained]
            metrics["staleness"] = mean(staleness)
            metrics["max_staleness"] = max(staleness, default=None)
            metrics["trainer_wait_seconds"] = self._waited_seconds
            metrics["sampler_wait_seconds"] = self._sampler.take_idle_seconds()
        return metrics

    def _grade(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        with interrupts.abandonable():
            return self._plan.grader.score(groups, self._trainer_state)

    def _seed_rewards(self, purpose: str) -> None:
        """Seeds the global generators, which rewards may draw from. A resumed run then needs no saved random state."""
        set_seed(derive_seed(self._plan.recipe.run.seed, purpose, self._version, self._ranks.rank) % 2**32)

    def _send_weights(self) -> None:
        weights = self._weights(self._sampler.takes_merged)
        self._ranks.on_each(lambda: self._sampler.load_weights(weights, self._version), weights)

    def _recovering[T](self, action: Callable[[], T]) -> T:
        """Runs `action`. If the sampler has lost its weights, sends them again and retries.

        The sampler cannot do this itself, because all ranks must take part in gathering the weights.
        """
        for _ in range(_MAX_RESENDS):
            try:
                return action()
            except SamplerLost as error:
                log.warning("%s", error)
            with suppress(SamplerLost):  # the next try reports it
                self._send_weights()
        return action()
