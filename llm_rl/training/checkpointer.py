"""Saving checkpoints during training: on schedule, for a best score, and when the run is stopped."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Literal, NoReturn

import torch

from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError, OutOfMemory, TrainingError
from llm_rl.evaluation.run_log import EvaluationLog
from llm_rl.learner.engine import STATE_KINDS
from llm_rl.learner.update import Learner
from llm_rl.planning.out_of_memory import explaining_out_of_memory
from llm_rl.rewards.time_limits import saving_if_stuck
from llm_rl.rollouts.batch_source import BatchSource
from llm_rl.runs.checkpoints import Progress, write_checkpoint
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.retention import mark_saved_as_best, prune

log = logging.getLogger(__name__)

Phase = Literal["sampling", "the update"]


class Checkpointer:
    """Decides when a checkpoint is due, and writes it. Its methods are collective: call them on all ranks."""

    def __init__(
        self, recipe: Recipe, ranks: Ranks, folder: RunFolder, learner: Learner, source: BatchSource, start: Progress
    ) -> None:
        self._recipe = recipe
        self._ranks = ranks
        self._folder = folder
        self._learner = learner
        self._source = source
        self._saved_at = time.monotonic()
        self.saved_step = start.step
        self.resume_from = start
        """The progress that the next checkpoint records. The learner's weights must be those of this step."""

    def is_due(self, step: int) -> bool:
        """Returns whether `run.save_every` or `run.save_minutes` calls for a checkpoint after this step."""
        config = self._recipe.run
        by_steps = config.save_every and step % config.save_every == 0
        by_time = config.save_minutes and time.monotonic() - self._saved_at >= 60 * config.save_minutes
        return self._ranks.on_main(lambda: bool(by_steps or by_time))  # the ranks' clocks may disagree

    def save(self, as_best: bool = False) -> None:
        """Writes the checkpoint of `resume_from` unless it exists, and deletes what the run no longer keeps."""
        if self.saved_step < self.resume_from.step:
            self._write(as_best)
        self._ranks.on_main(self._prune)

    def save_and_fail(self, reason: str) -> NoReturn:
        """Saves, and raises a `TrainingError` that gives the reason and says where the run would resume."""
        self.save()
        if not self.saved_step:
            raise TrainingError(f"{reason}\nNothing has been trained, so the same command starts the run afresh.")
        raise TrainingError(f"{reason}\nStep {self.saved_step} is saved, and the same command goes on from there.")

    @contextmanager
    def saving_if_stopped(self, phase: Phase, progress: Progress) -> Iterator[None]:
        """If the block raises, saves first where that is safe. `progress` is that of the last finished step."""
        try:
            with (
                nullcontext() if self._ranks.sharding.stage else saving_if_stuck(self.save),
                explaining_out_of_memory(phase, self._learner.recipe),
            ):
                yield
        except BaseException as failure:
            if self._can_save_after(failure, phase, progress) and self.saved_step < self.resume_from.step:
                log.info("Saving step %d before stopping.", self.resume_from.step)
                self.save()
            if isinstance(failure, SystemExit):
                raise TrainingError(f"Something called sys.exit() during {phase}.") from failure
            raise

    def _can_save_after(self, failure: BaseException, phase: Phase, progress: Progress) -> bool:
        """Returns whether it is safe to save after this failure.

        Saving needs the weights of a finished step, and needs every rank to have stopped at the same place.
        """
        is_sharded = bool(self._ranks.sharding.stage)
        if phase == "sampling":
            # `Ranks.on_each` raises these failures on all ranks together.
            is_on_all_ranks = isinstance(failure, KeyboardInterrupt | InputError | TrainingError)
            return not is_sharded or (is_on_all_ranks and not isinstance(failure, OutOfMemory))
        weights_are_unchanged = self._learner.optimizer_steps == progress.optimizer_steps
        return not is_sharded and weights_are_unchanged and not isinstance(failure, KeyboardInterrupt)

    def _write(self, as_best: bool) -> None:
        if self._ranks.sharding.stage:  # gathering the shards needs the memory that an awake sampler holds
            self._source.release_memory()
        weights = self._learner.weights_to_save()
        state = {str(kind): self._learner.state(kind) for kind in STATE_KINDS}

        def save_model(path: Path) -> None:
            self._learner.policy.save(path, weights)
            if as_best:
                mark_saved_as_best(path)

        with explaining_out_of_memory("saving", self._recipe):
            write = partial(write_checkpoint, self._folder, self.resume_from, save_model, state)
            self._ranks.on_main(write, weights, *state.values())
        self.saved_step = self.resume_from.step
        self._saved_at = time.monotonic()

    def _prune(self) -> None:
        best = EvaluationLog(self._folder).best()
        policy = self._learner.policy
        rounds_weights = policy.model.dtype != torch.float32 and not policy.adapter
        prune(self._folder, self._recipe.run, best["step"] if best else None, rounds_weights)
