"""A sampler's record of one request, from its submission until it is finished or suspended."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from llm_rl.records import Episode, Group
from llm_rl.sampling.protocol import PartialEpisode, Request
from llm_rl.sampling.stopping import StopRule


class OpenGroup:
    """A sampler adds tokens to the episodes as it draws them, and this class decides when each one has ended."""

    def __init__(self, request: Request, rule: StopRule, greedy_once: bool = False) -> None:
        """With `greedy_once`, a request at temperature zero samples one episode, and its group repeats that one."""
        self.request = request
        self._rule = rule
        self._version = request.started_version
        count = 1 if greedy_once and not request.temperature else request.count
        started = [deepcopy(episode) for episode in request.started[:count]]
        self.episodes = started or [PartialEpisode() for _ in range(count)]
        self.unfinished = [index for index, episode in enumerate(self.episodes) if not episode.stop_reason]
        """The indices of the episodes that have not ended."""

    def context(self, index: int) -> list[int]:
        """Returns the tokens that an episode continues from: the prompt, then its own so far."""
        return [*self.request.prompt.token_ids, *self.episodes[index].token_ids]

    def tokens_left(self, index: int) -> int:
        """Returns how many more tokens episode `index` may have."""
        return self.request.max_new_tokens - len(self.episodes[index].token_ids)

    def extend(
        self, index: int, token_ids: Sequence[int], logprobs: Sequence[float], version: int, is_cut_off: bool = False
    ) -> bool:
        """Adds tokens that the weights of `version` drew, and returns whether the episode has ended.

        Tokens after the one that ends it are dropped. `is_cut_off` says that the sampler has no room for more.
        """
        episode = self.episodes[index]
        length_before = len(episode.token_ids)
        for token in token_ids:
            episode.token_ids.append(token)
            episode.stop_reason = self._rule.reason(episode.token_ids, self.request)
            if episode.stop_reason:
                break
        episode.logprobs += logprobs[: len(episode.token_ids) - length_before]
        if token_ids and (self._version is None or version < self._version):
            self._version = version
        if is_cut_off and not episode.stop_reason:
            episode.stop_reason = "length"
        if episode.stop_reason:
            self.unfinished.remove(index)
        return episode.stop_reason is not None

    def result(self) -> Group:
        """Returns the finished group. Its version is that of the oldest weights that drew one of its tokens."""
        assert not self.unfinished
        assert self._version is not None
        episodes = [Episode(e.token_ids, e.logprobs, e.stop_reason) for e in self.episodes if e.stop_reason]
        return Group(self.request.prompt, self._repeated(episodes), self._version)

    def remainder(self) -> Request:
        """Returns the request that continues this group."""
        return replace(self.request, started=tuple(self._repeated(self.episodes)), started_version=self._version)

    def _repeated[T](self, episodes: list[T]) -> list[T]:
        return episodes * (self.request.count // len(episodes))
