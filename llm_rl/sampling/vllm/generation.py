"""Stepping an in-process vLLM engine, and moving the tokens that it draws into open groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from llm_rl.sampling.open_group import OpenGroup
from llm_rl.sampling.vllm.settings import sampling_parameters


@dataclass(frozen=True, slots=True)
class _Running:
    group: OpenGroup
    index: int
    version: int

    def extend(self, token_ids: Sequence[int], choices: Any, is_cut_off: bool = False) -> bool:
        """As `OpenGroup.extend`. `choices` is vLLM's log-probabilities: for each token, a dictionary by token id."""
        logprobs = [] if choices is None else [by[token].logprob for token, by in zip(token_ids, choices, strict=True)]
        return self.group.extend(self.index, token_ids, logprobs, self.version, is_cut_off)


class Generation:
    """Each episode is a vLLM request of its own, so that it can be stopped or continued apart from its group."""

    def __init__(self, engine: Any, end_ids: frozenset[int]) -> None:
        """`engine` is an `LLMEngine`."""
        self._engine = engine
        self._end_ids = end_ids
        self._request_ids = map(str, count())
        self._running: dict[str, _Running] = {}

    def add(self, group: OpenGroup, version: int, adapter_request: Any) -> None:
        """Gives the engine the group's unfinished episodes."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        # A report after every token takes time, and only the search for stop strings needs it.
        kind = RequestOutputKind.DELTA if group.request.stop else RequestOutputKind.FINAL_ONLY
        for index in group.unfinished:
            request_id = next(self._request_ids)
            prompt = {"prompt_token_ids": group.context(index)}
            parameters = sampling_parameters(group, index, self._end_ids)
            settings = SamplingParams(**parameters, detokenize=False, output_kind=kind)
            self._engine.add_request(request_id, prompt, settings, lora_request=adapter_request)
            self._running[request_id] = _Running(group, index, version)

    def step(self) -> bool:
        """Runs one pass of the engine, and returns whether that finished a group."""
        has_finished_group = False
        for result in self._engine.step():
            (output,) = result.outputs
            running = self._running[result.request_id]
            if running.extend(output.token_ids, output.logprobs, is_cut_off=result.finished):
                del self._running[result.request_id]
                has_finished_group |= not running.group.unfinished
                if not result.finished:  # it ended at a stop string, which vLLM was not told of
                    self._engine.abort_request([result.request_id])
        return has_finished_group

    def abort(self) -> None:
        """Takes every episode out of the engine. Its group keeps the tokens drawn so far."""
        # vLLM reports nothing for an aborted request, so the tokens that it has not reported are read from its state.
        for state in self._engine.output_processor.request_states.values():
            running = self._running[state.external_req_id]
            if not running.group.request.stop:
                running.extend(state.detokenizer.output_token_ids, state.logprobs_processor.logprobs)
        self._engine.abort_request(list(self._running))
        self._running.clear()
