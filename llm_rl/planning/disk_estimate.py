"""Estimating the disk space that a run will need, from the model's config alone."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace

from llm_rl.config.schema import RunConfig
from llm_rl.errors import InputError
from llm_rl.planning.memory_estimate import GIB, MemoryEstimate
from llm_rl.planning.run_plan import RunPlan
from llm_rl.policy.description import compute_dtype
from llm_rl.runs.checkpoints import training_state_bytes
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.writable import nearest_existing

log = logging.getLogger(__name__)

# The approximate sizes of a token and of a row in the rollout log.
_BYTES_PER_TOKEN = 4
_BYTES_PER_ROW = 400


@dataclass(frozen=True)
class DiskEstimate:
    """The disk space that the remaining steps will add. All sizes are in bytes."""

    config: RunConfig
    step: int
    last_step: int
    evaluates: bool
    weights: int
    """The weights of one checkpoint."""
    masters: int
    """The fp32 master weights that the best checkpoint keeps, if its own weights are less precise."""
    training_state: int
    """The training state of one checkpoint."""
    state_on_disk: int
    """The training state that earlier checkpoints hold now, and that new ones will replace."""
    in_transit: int
    """The weights that are written for sampling servers to read."""
    logs: int
    """The rollout logs, if every reply reaches the length limit."""
    free: int

    @classmethod
    def of(
        cls, plan: RunPlan, estimate: MemoryEstimate, folder: RunFolder, step: int, last_step: int
    ) -> "DiskEstimate":
        """Returns the estimate for training from `step` to `last_step`."""
        recipe = plan.recipe
        sampling = plan.recipe.sampling
        width = 4 if recipe.model.lora else compute_dtype(recipe.model, estimate.ranks.device).itemsize
        weights = width * estimate.trained
        replies = max(last_step - step, 0) * sampling.prompts_per_step * sampling.group_size
        return cls(
            recipe.run,
            step,
            last_step,
            plan.evaluates,
            weights,
            masters=4 * estimate.trained * (width < 4),
            training_state=12 * estimate.trained,
            state_on_disk=training_state_bytes(folder),
            in_transit=weights * (estimate.backend == "server"),
            logs=replies * (_BYTES_PER_ROW + _BYTES_PER_TOKEN * plan.longest_rollout),
            free=shutil.disk_usage(nearest_existing(folder.checkpoint_path(last_step))).free,
        )

    def parts(self) -> dict[str, int]:
        """Returns sizes by description, at the peak: while a checkpoint is written and the old ones still exist."""
        config = self.config
        every = self.config.save_every
        if self.step >= self.last_step:
            return {}
        scheduled = 1 + ((self.last_step - 1) // every - self.step // every if every else 0)
        evaluates_between = self.evaluates and not (every and config.eval_every % every == 0)
        extra = (self.last_step - 1) // config.eval_every - self.step // config.eval_every if evaluates_between else 0
        saves = scheduled + extra
        newest = config.keep_checkpoints + 1
        kept = min(saves, newest + self.evaluates + (scheduled - 1) * (config.keep_weights == "all"))
        state = min(saves * self.training_state, max(newest * self.training_state - self.state_on_disk, 0))
        return {
            f"weights of {kept:,} checkpoints": kept * self.weights,
            "training state of the newest": state,
            "master weights of the best": self.masters * (self.evaluates and saves > newest),
            "weights on their way to servers": self.in_transit,
        }

    @property
    def needed(self) -> int:
        """The bytes that must be free: the sum of `parts`."""
        return sum(self.parts().values())

    def lines(self) -> Iterator[str]:
        """Yields the table that `llm-rl check` prints."""
        yield f"\nDisk, in GiB, with run.keep_weights={self.config.keep_weights}:\n"
        yield from (f"  {name:<36}{size / GIB:8.2f}" for name, size in self.parts().items() if size)
        yield f"  {'peak':<36}{self.needed / GIB:8.2f} of {self.free / GIB:.1f} free here"
        yield f"  {'and for rollout logs, up to':<36}{self.logs / GIB:8.2f}"
        if self.config.save_minutes and self.config.keep_weights == "all":
            yield f"  {'and for each save by the clock':<36}{self.weights / GIB:8.2f}"

    def check(self) -> None:
        """Raises InputError, naming the changes that help, if the checkpoints cannot fit."""
        if self.needed <= self.free:
            if self.needed + self.logs > self.free:
                log.warning("With long replies, the rollout logs could fill the disk. `llm-rl check` has the sizes.")
            return
        options: dict[str, dict[str, str | int]] = {
            "run.keep_weights=best": {"keep_weights": "best"},
            "run.keep_weights=best run.keep_checkpoints=1": {"keep_weights": "best", "keep_checkpoints": 1},
        }
        others = {name: replace(self, config=self.config.model_copy(update=change)) for name, change in options.items()}
        remedies = [
            f"{name} needs {other.needed / GIB:.1f} GiB" for name, other in others.items() if other.needed < self.needed
        ]
        raise InputError(
            f"The checkpoints need {self.needed / GIB:.1f} GiB, and the disk of {self.config.dir} has "
            f"{self.free / GIB:.1f} GiB free. Free some, set run.dir to a larger disk, or tune with model.lora."
            + "".join(f"\n  {remedy}" for remedy in remedies)
        )
