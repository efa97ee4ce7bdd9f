"""From sampled token ids to the text that rewards read."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from llm_rl.records import Episode, Prompt
from llm_rl.rewards.reply_marks import ANSWER_TAGS, Effect, Mark, ReplyMarks
from reward_models.reasoning import REASONING_TAG, outside_reasoning

_LONGEST_TOKEN = 32
_PROMPT_TAIL_TOKENS = 8
_MOST_CONTROL_TOKENS_IN_A_MARK = 4


class ReplyReader:
    r"""Decodes replies so that reasoning is inside <think> tags, however the tokenizer marks it.

    Gemma 4's `<|channel>thought\nHmm.<channel|>23<turn|>` becomes `<think>Hmm.</think>23`. Control tokens and message
    headers are removed, with a line break to separate the text on either side. Tags such as <answer> stay.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._marks = ReplyMarks(tokenizer)

    def text(self, prompt: Prompt, completion: Episode) -> str:
        """Returns the reply's text, without its end token.

        It has no opening <think> if the prompt opened the reasoning, and no </think> if the reasoning never ended.
        """
        token_ids = completion.token_ids
        if completion.stop_reason == "end_token" and token_ids and token_ids[-1] not in self._marks.content_tag_ids:
            token_ids = token_ids[:-1]
        lead_in, opened = self._lead_in(prompt)
        text = lead_in + self._decode(token_ids)
        return _rewritten(text, self._marks.among(token_ids), len(lead_in), opened)

    def opens_reasoning(self, prompt: Prompt) -> bool:
        """Whether the reply starts inside reasoning. A tag before the prompt's last control token does not count."""
        tail = prompt.token_ids[-_PROMPT_TAIL_TOKENS:]
        after_controls = tail[max(self._control_places(tail), default=-1) + 1 :]
        return outside_reasoning(self._decode(after_controls))[1] or self._lead_in(prompt)[1]

    def _lead_in(self, prompt: Prompt) -> tuple[str, bool]:
        """Returns the prompt's text from its last mark on, and whether that mark opens reasoning.

        The text is needed because the reply may complete the mark.
        """
        if not self._marks.delimiters:
            return "", False
        places = self._control_places(prompt.token_ids)[-_MOST_CONTROL_TOKENS_IN_A_MARK:]
        tail = prompt.token_ids[min(places, default=0) :]
        text = self._decode(tail)
        found = list(_find(text, self._marks.among(tail)))
        if not found or found[-1][0] not in (Effect.OPEN, Effect.HEADER):
            return "", False
        effect, match = found[-1]
        has_control_token = any(self._marks.control_tokens[prompt.token_ids[place]] in match[0] for place in places)
        if not has_control_token and text[match.end() :].strip():
            return "", False  # the prompt only mentions the mark
        return text[match.start() :], effect is Effect.OPEN

    def _control_places(self, token_ids: list[int]) -> list[int]:
        return [place for place, token in enumerate(token_ids) if token in self._marks.control_tokens]

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)


def before_stop_string(text: str, stop: Sequence[str]) -> str:
    """Returns a stopped reply without a stop string that starts something new, such as "Question:".

    It would otherwise be read as the reply's last sentence. A closing tag or punctuation, which may complete the
    answer, stays.
    """
    openers = [string for string in stop if re.search(r"[^\W\d]|#", string) and "</" not in string]
    # The last token may go on past the string. An earlier occurrence is part of a prefill.
    starts = [text.rfind(string) for string in openers if string in text[-len(string) - _LONGEST_TOKEN :]]
    return text[: max(starts)] if starts else text


def _find(text: str, marks: Sequence[Mark]) -> Iterator[tuple[Effect, re.Match[str]]]:
    """Yields the marks in the text, in order and without overlaps. At one position, the mark listed first wins."""
    found = [(mark.effect, match) for mark in marks for match in mark.pattern.finditer(text) if match[0]]
    end = 0
    inside = False
    for effect, match in sorted(found, key=lambda pair: pair[1].start()):
        if match.start() < end or (effect is Effect.CLOSE_IF_OPEN and not inside):
            continue
        if effect in (Effect.HIDE, Effect.HEADER) and match[0].strip().lower() in ANSWER_TAGS:
            continue  # a response template may delimit its content with them, but rewards look for them
        end = match.end()
        inside = inside if effect is Effect.HIDE else effect is Effect.OPEN
        yield effect, match


def _rewritten(text: str, marks: Sequence[Mark], start: int, inside: bool) -> str:
    """Returns the text from `start` on, with <think> tags for the marks. `inside` says if it starts in reasoning."""
    written: list[str] = []
    pieces: list[str] = []  # since reasoning last began or ended
    for effect, match in _find(text, marks):
        pieces.append(text[start : match.start()])
        start = max(start, match.end())
        if effect is Effect.HIDE or (effect is Effect.OPEN and inside) or (effect is Effect.HEADER and not inside):
            continue
        if effect is Effect.OPEN:
            written += [_joined(pieces), "<think>"]
        else:
            written += ["" if inside else "<think>", _as_reasoning(pieces), "</think>"]
        pieces = []
        inside = effect is Effect.OPEN
    pieces.append(text[start:])
    return "".join(written) + (_as_reasoning(pieces) if inside else _joined(pieces))


def _as_reasoning(pieces: list[str]) -> str:
    """Joins the pieces and removes reasoning tags, since a </think> would make the rest look like the answer."""
    return REASONING_TAG.sub("\n", _joined(pieces))


def _joined(pieces: list[str]) -> str:
    """Joins the pieces, with a line break between any two that have no white space between them."""
    kept: list[str] = []
    for piece in filter(None, pieces):
        if kept and not kept[-1][-1].isspace() and not piece[0].isspace():
            kept.append("\n")
        kept.append(piece)
    return "".join(kept)
