"""Separating a reply's reasoning blocks from what it tells the reader."""

import re

REASONING_TAG = re.compile(
    r"<(/?)(?:think|thinking|reasoning|thought)>|\[(/?)THINK\]|<\|(?:begin|(end))_of_thought\|>", re.IGNORECASE
)


def outside_reasoning(reply: str) -> tuple[str, bool]:
    """The text outside reasoning blocks, and whether the reply ends inside one."""
    kept: list[str] = []
    start, inside = 0, False
    for tag in REASONING_TAG.finditer(reply):
        closes = any(tag.groups())
        if not inside and closes:
            kept.clear()  # the chat template opened this block
        elif not inside:
            kept.append(reply[start : tag.start()])
        start, inside = tag.end(), not closes
    return "\n".join(kept if inside else [*kept, reply[start:]]), inside
