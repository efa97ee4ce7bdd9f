"""The disk space that a run will need, from the model's config alone."""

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

_BYTES_PER_TOKEN, _BYTES_PER_ROW = 4, 400  # in the rollout log


@dataclass(frozen=True)
class DiskPlan:
    """Sizes are in bytes, and count only what the steps still to come will add."""

    config: RunConfig
    step: int
    last_step: int
    evaluates: bool
    weights: int
    """Of one checkpoint."""
    masters: int
    """Of the best checkpoint, where its weights are rounded."""
    training_state: int
    """Of one checkpoint that can be resumed from."""
    state_on_disk: int
    in_transit: int
    logs: int
    """At most, with every reply as long as it may be."""
    free: int

    @classmethod
    def of(cls, plan: RunPlan, footprint: MemoryEstimate, folder: RunFolder, step: int, last_step: int) -> "DiskPlan":
        recipe, sampling = plan.recipe, plan.recipe.sampling
        width = 4 if recipe.model.lora else compute_dtype(recipe.model, footprint.ranks.device).itemsize
        weights = width * footprint.trained
        replies = max(last_step - step, 0) * sampling.prompts_per_step * sampling.group_size
        return cls(
            recipe.run,
            step,
            last_step,
            plan.evaluates,
            weights,
            masters=4 * footprint.trained * (width < 4),
            training_state=12 * footprint.trained,
            state_on_disk=training_state_bytes(folder),
            in_transit=weights * (footprint.backend == "server"),
            logs=replies * (_BYTES_PER_ROW + _BYTES_PER_TOKEN * plan.longest_rollout),
            free=shutil.disk_usage(nearest_existing(folder.checkpoint_path(last_step))).free,
        )

    def parts(self) -> dict[str, int]:
        """At the peak, which is while a checkpoint is written and the old ones are still there."""
        config, every = self.config, self.config.save_every
        if self.step >= self.last_step:
            return {}
        scheduled = 1 + ((self.last_step - 1) // every - self.step // every if every else 0)
        evaluates_between = self.evaluates and not (every and config.eval_every % every == 0)
        extra = (self.last_step - 1) // config.eval_every - self.step // config.eval_every if evaluates_between else 0
        saves, newest = scheduled + extra, config.keep_checkpoints + 1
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
        return sum(self.parts().values())

    def lines(self) -> Iterator[str]:
        yield f"\nDisk, in GiB, with run.keep_weights={self.config.keep_weights}:\n"
        yield from (f"  {name:<36}{size / GIB:8.2f}" for name, size in self.parts().items() if size)
        yield f"  {'peak':<36}{self.needed / GIB:8.2f} of {self.free / GIB:.1f} free here"
        yield f"  {'and for rollout logs, up to':<36}{self.logs / GIB:8.2f}"
        if self.config.save_minutes and self.config.keep_weights == "all":
            yield f"  {'and for each save by the clock':<36}{self.weights / GIB:8.2f}"

    def check(self) -> None:
        """Refuses a run whose checkpoints cannot fit, and names the changes that help."""
        if self.needed <= self.free:
            if self.needed + self.logs > self.free:
                log.warning("With long replies, the rollout logs could fill the disk. `llm-rl check` has the sizes.")
            return
        options: dict[str, dict[str, str | int]] = {
            "run.keep_weights=best": {"keep_weights": "best"},
            "run.keep_weights=best run.keep_checkpoints=1": {"keep_weights": "best", "keep_checkpoints": 1},
        }
        plans = {name: replace(self, config=self.config.model_copy(update=change)) for name, change in options.items()}
        remedies = [
            f"{name} needs {other.needed / GIB:.1f} GiB" for name, other in plans.items() if other.needed < self.needed
        ]
        raise InputError(
            f"The checkpoints need {self.needed / GIB:.1f} GiB, and the disk of {self.config.dir} has "
            f"{self.free / GIB:.1f} GiB free. Free some, set run.dir to a larger disk, or tune with model.lora."
            + "".join(f"\n  {remedy}" for remedy in remedies)
        )
