"""Telling what a conversation's last assistant message is: a prefill to continue, or a reference reply to hide."""

import re
from collections import Counter
from collections.abc import Sequence

from llm_rl.config.schema import LastReply
from llm_rl.records import Row
from reward_models import grade
from reward_models.reasoning import outside_reasoning

_FINAL_ANSWER = re.compile(r"\\boxed\{[^{}]+[{}]|####\s*\S|</answer>|\banswer(?: is:?|:)\s*[^\s:$\\<(]", re.IGNORECASE)
_OPEN_ENDING = re.compile(
    r"""(?:[:,=({\[]|: ?"|\b(?:is|are|the|equals|that)"""
    r"|<(?:think\w*|reasoning|thought|answer|solution|code)>|<think>\s*</think>)\s*\Z"
)
_MOST = 0.8


def kind_of_reply(message: Row, gold: str | None) -> LastReply | None:
    """Returns what the message is by its own text, or None if that does not show."""
    text = message["content"]
    if message.get("prefix") or message.get("partial"):  # as some providers' APIs mark one
        return "prefill"
    if message.get("tool_calls") or not text.strip() or _FINAL_ANSWER.search(text):
        return "reference"
    is_open = bool(_OPEN_ENDING.search(text[-100:]) or text.count("```") % 2 or outside_reasoning(text)[1])
    if gold and _states(text, gold):
        return None if is_open else "reference"
    return "prefill" if is_open else None


def common_prefill(replies: Sequence[tuple[Row, str | None]]) -> str | None:
    """Takes last replies with their gold answers. One text for problems with different answers cannot be finished."""
    texts, golds = {message["content"] for message, _ in replies}, sorted({gold for _, gold in replies if gold})
    if len(texts) != 1 or kind_of_reply(replies[0][0], None) == "reference":
        return None
    differ = any(not grade(f"\\boxed{{{gold}}}", golds[0]).reward for gold in golds[1:])  # and not just in spelling
    return texts.pop() if differ else None


def kind_of_replies(replies: Sequence[tuple[Row, str | None]], in_transcripts: bool) -> LastReply | None:
    """Takes a sample of a source's last replies, with their gold answers. Returns None if each must speak for itself.

    `in_transcripts` says that the column's name, such as `messages`, is one for whole conversations.
    """
    kinds = Counter(kind_of_reply(*pair) for pair in replies)
    has_gold = any(gold for _, gold in replies)
    if kinds["reference"] > max(kinds[None], _MOST * (kinds["reference"] + kinds["prefill"])):
        return "reference"  # the others are wrong, cut off or worded otherwise
    if in_transcripts and kinds["prefill"] <= (1 - _MOST) * len(replies) and (kinds["reference"] or not has_gold):
        return "reference"
    return None


def _states(text: str, gold: str) -> bool:
    """Whether the gold answer stands in the text as a word or number of its own."""
    pattern = rf"(?<![\w.]){re.escape(gold.replace(',', ''))}(?!\w|\.\d)"
    return re.search(pattern, text.replace(",", ""), re.IGNORECASE if len(gold) > 1 else re.NOFLAG) is not None
