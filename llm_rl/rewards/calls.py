"""One call of a reward function, in TRL's convention or verl's. It gives a score or a fault for each reply."""

import asyncio
import inspect
import json
import math
import time
import traceback
from collections.abc import Awaitable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from llm_rl.distributed import interrupts
from llm_rl.errors import briefly
from llm_rl.records import Row
from llm_rl.rewards.building import Reward
from llm_rl.rewards.process_state import restoring_process_state
from llm_rl.rewards.time_limits import TimedOut, await_within, call_within, outcome_of
from reward_models.functions import RewardError, text_of

MAX_SCORE = 1e15  # far larger ones overflow in the loss


@dataclass
class Score:
    """A reward's result for one reply, with the notes (`extras`) and the metrics that it asked to have logged."""

    value: float | None
    """None where the reward does not apply."""
    extras: Row = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Fault:
    """One call failed to score a reply. If retries fail too, it becomes a `Failure`."""

    message: str
    kind: type[BaseException]
    seconds: float = 0.0
    """How long the call took to fail."""


Outcome = Score | Fault


class WrongShape(RewardError):
    """A function did not return one entry for each completion."""


class Call:
    """One reward with its arguments for a batch of replies. `run_calls` runs it."""

    def __init__(self, reward: Reward, arguments: dict[str, Any], seconds: float) -> None:
        """`arguments` has all keywords but `log_extra` and `log_metric`. `seconds` limits only users' functions."""
        self.reward = reward
        self.seconds = seconds
        self._count = len(arguments["completions"])
        self._offered = arguments | {"log_extra": self._log_extra, "log_metric": self._log_metric}
        self._extras: list[Row] = [{} for _ in range(self._count)]
        self._metrics: dict[str, float] = {}

    def check_signature(self) -> None:
        """Raises RewardError if the function requires an argument that we do not provide."""
        self._accepted(self._verl_arguments(0) if self._takes_one_reply else self._offered)

    def start(self) -> list[Outcome] | Awaitable[list[Outcome]]:
        """Calls the function. Returns an outcome for each reply, or an awaitable of them if the function is async."""
        function = self.reward.function
        if not self._takes_one_reply:
            returned = function(**self._accepted(self._offered))
        else:
            returned = [function(**self._accepted(self._verl_arguments(index))) for index in range(self._count)]
            returned = _gathered(returned) if inspect.isawaitable(returned[0]) else returned
        return self._read_later(returned) if inspect.isawaitable(returned) else self._read(returned)

    def faults(self, error: BaseException, seconds: float) -> list[Outcome]:
        """Returns the same fault for every reply, for a call that raised `error` after `seconds`."""
        if isinstance(error, RewardError):
            message = str(error)
        elif isinstance(error, TimedOut):
            message = f"The reward '{self.reward.name}' took over {self.seconds:g} s (run.reward_timeout_seconds)."
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = outcome_of(lambda: briefly(error))  # its __str__ is the user's code too, and may raise
            message = f"The reward '{self.reward.name}' raised {type(error).__name__}: {text}"
            message += f" ({place.filename}:{place.lineno})"
        return [Fault(message, type(error), seconds)] * self._count

    @property
    def _takes_one_reply(self) -> bool:
        """Whether it follows verl's convention, with one call for each reply."""
        return "solution_str" in inspect.signature(self.reward.function).parameters

    def _verl_arguments(self, index: int) -> dict[str, Any]:
        row = {name: values[index] for name, values in self._offered.items() if isinstance(values, list)}
        stored = row["reward_model"] if isinstance(row.get("reward_model"), dict) else row
        return {
            "data_source": row.get("data_source"),
            "solution_str": text_of(row["completions"]),
            "ground_truth": stored.get("ground_truth", row["answer"]),
            "extra_info": row.get("extra_info") or {},
        }

    def _accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        signature = inspect.signature(self.reward.function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        accepted = {key: value for key, value in offered.items() if takes_all or key in signature.parameters}
        try:
            signature.bind(**accepted)
        except TypeError as error:
            name = self.reward.name
            raise RewardError(f"The reward '{name}' is {error}. It can take: {', '.join(offered)}.") from None
        return accepted

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        for extras, value in zip(self._extras, values, strict=True):
            extras[str(column)] = _as_json(value)

    def _log_metric(self, name: str, value: float) -> None:
        if abs(float(value)) <= MAX_SCORE:
            self._metrics[str(name)] = float(value)

    async def _read_later(self, pending: Awaitable[Any]) -> list[Outcome]:
        return self._read(await pending)

    def _read(self, returned: Any) -> list[Outcome]:
        entries = returned
        if isinstance(returned, Mapping) and "score" in returned:
            entries = returned["score"]
            for name, values in returned.items():
                if name != "score" and isinstance(values := _as_json(values), list) and len(values) == self._count:
                    self._log_extra(name, values)
        # These are iterable, but would give characters, keys, or scores in no fixed order.
        is_sequence = not isinstance(entries, str | bytes | Mapping | Set)
        is_sequence = is_sequence and not isinstance(outcome_of(lambda: iter(entries)), TypeError)
        if not is_sequence or len(entries := list(entries)) != self._count:
            raise WrongShape(self._complaint(returned))
        return [self._outcome(entry, extras) for entry, extras in zip(entries, self._extras, strict=True)]

    def _outcome(self, entry: Any, extras: Row) -> Outcome:
        if isinstance(entry, Mapping) and "score" in entry:
            extras |= {str(name): _as_json(value) for name, value in entry.items() if name != "score"}
            entry = entry["score"]
        try:
            value = math.nan if entry is None else float(entry.item() if hasattr(entry, "item") else entry)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            value = math.inf
        if abs(value) > MAX_SCORE:
            return Fault(self._complaint(entry), RewardError)
        return Score(None if math.isnan(value) else value, extras, self._metrics)

    def _complaint(self, returned: Any) -> str:
        return (
            f"The reward '{self.reward.name}' must return a list with a finite number, None or {{'score': ...}} "
            f"for each completion. Given {self._count}, it gave {repr(returned)[:100]}."
        )


def run_calls(calls: Sequence[Call]) -> list[list[Outcome]]:
    """Returns each call's outcomes. Async functions run concurrently, after the others.

    An exception in a function becomes a `Fault`. Only a KeyboardInterrupt is raised.
    """
    ends: list[Any] = []
    seconds: list[float] = []
    for call in calls:
        interrupts.check()
        started = time.monotonic()
        with restoring_process_state():
            ends.append(outcome_of(call.start) if call.reward.is_built_in else call_within(call.seconds, call.start))
        seconds.append(time.monotonic() - started)
        _pass_on_interrupt(ends[-1])
    if waiting := [index for index, end in enumerate(ends) if inspect.isawaitable(end)]:
        started = time.monotonic()
        with restoring_process_state():
            awaited = await_within([calls[index].seconds for index in waiting], [ends[index] for index in waiting])
        for index, end in zip(waiting, awaited, strict=True):
            _pass_on_interrupt(end)
            ends[index] = end
            seconds[index] = time.monotonic() - started
    return [
        call.faults(end, taken) if isinstance(end, BaseException) else end
        for call, end, taken in zip(calls, ends, seconds, strict=True)
    ]


def _pass_on_interrupt(end: Any) -> None:
    if isinstance(end, KeyboardInterrupt):
        raise end


async def _gathered(awaitables: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*awaitables)


def _as_json(value: Any) -> Any:
    """Returns a JSON copy, which can be sent to other ranks and logged even if the function changes the original."""
    try:
        return json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError):
        return repr(value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
