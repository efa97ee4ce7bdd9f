"""Deciding where an episode ends. Every sampler uses this one rule, so they all stop at the same token."""

from typing import Any

from llm_rl.records import StopReason
from llm_rl.sampling.protocol import Request

_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what a token decodes to if it holds only some of a character's bytes


class StopRule:
    """Tokens are decoded only to look for stop strings. The text is never encoded again."""

    def __init__(self, end_ids: frozenset[int], tokenizer: Any) -> None:
        self.end_ids = end_ids
        self._tokenizer = tokenizer
        self._token_texts: dict[int, str] = {}

    def reason(self, token_ids: list[int], request: Request) -> StopReason | None:
        """Returns why an episode ends with the last of these tokens, or None if it goes on."""
        if token_ids[-1] in self.end_ids:
            return "end_token"
        if request.stop and self._completes_string(token_ids, request.stop):
            return "stop_string"
        return "length" if len(token_ids) >= request.max_new_tokens else None

    def _completes_string(self, token_ids: list[int], strings: tuple[str, ...]) -> bool:
        # This runs for every sampled token, so most tokens must be ruled out without decoding anything.
        last = self._token_text(token_ids[-1])
        candidates = [string for string in strings if string[-1] in last or _PARTIAL_CHARACTER in last]
        if not candidates:
            return False
        tail = self._tail(token_ids, max(map(len, candidates)) + len(last))
        return any(string in tail for string in candidates)

    def _token_text(self, token: int) -> str:
        """Returns the token's text, twice over: some tokenizers drop the leading space of a text's first token."""
        if token not in self._token_texts:
            self._token_texts[token] = self._decode([token, token])
        return self._token_texts[token]

    def _tail(self, token_ids: list[int], characters: int) -> str:
        """Returns the end of the text: more than `characters` of it, if it is that long."""
        count = characters
        while True:
            text = self._decode(token_ids[-count:])
            # Starting in the middle of a character can garble the characters after it too.
            if count >= len(token_ids) or (len(text) > characters and not text.startswith(_PARTIAL_CHARACTER)):
                return text
            count = 2 * count + 1

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
