"""Recognising text that has already been through a chat template."""

import re

from llm_rl.records import Messages

_TURN_MARK = (
    r"<\|im_start\|>(?:system|user)|<\|start_header_id\|>|<start_of_turn>user|<\|turn>(?:system|user)"
    r"|<\|start\|>(?:system|developer|user)|<\|(?:system|user|START_OF_TURN_TOKEN)\|>|<\uff5cUser\uff5c>"
    r"|<\uff5cbegin\u2581of\u2581sentence\uff5c>|\[INST\]|\[SYSTEM_PROMPT\]"
)
# A marker counts only at the start, or right after a BOS token. Further on, a question may just be quoting it.
_TEMPLATED = re.compile(rf"\s*+(?:<[^<>\s]{{1,30}}>\s*+|\[gMASK\]){{0,3}}?(?:{_TURN_MARK})")


def looks_templated(content: str | Messages) -> bool:
    """Whether the text, or the last message, starts as the chat templates of common models do."""
    return _TEMPLATED.match(content if isinstance(content, str) else content[-1]["content"]) is not None
