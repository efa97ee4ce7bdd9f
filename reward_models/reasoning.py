"""Separating a reply's reasoning blocks from what it tells the reader."""

import re

# Each branch starts with a literal character, which lets the search skip all others quickly.
REASONING_TAG = re.compile(
    r"<(?i:(/?)(?:think|thinking|reasoning|thought)>|\|(?:begin|(end))_of_thought\|>)|\[(/?)(?i:THINK)\]"
    r"|<\|channel>(?:thought\b)?|<(channel)\|>"  # Gemma 4
    r"|<(?:\|start\|>assistant<)?\|channel\|>(?:analysis|(final))[^<>]{0,40}(?:<\|message\|>|\Z)"  # gpt-oss
    r"|a(?<=\Aa)nalysis(?=[A-Z])|assistant(final)"  # gpt-oss, decoded without its special tokens
)
"""Matches a mark that opens or closes reasoning. Only a closing one fills a group."""

_END_OF_TURN = re.compile(r"(?:<\|(?:return|end)\|>|<turn\|>)\s{0,4}\Z")


def outside_reasoning(reply: str) -> tuple[str, bool]:
    """Returns the text outside reasoning blocks, and whether the reply ends inside one."""
    kept: list[str] = []
    start, inside = 0, False
    for tag in REASONING_TAG.finditer(reply):
        closes = any(tag.groups())
        if not inside and closes:
            kept.clear()  # the chat template opened this block
        elif not inside:
            kept.append(reply[start : tag.start()])
        start, inside = tag.end(), not closes
    return "\n".join(kept if inside else [*kept, _END_OF_TURN.sub("", reply[start:])]), inside
