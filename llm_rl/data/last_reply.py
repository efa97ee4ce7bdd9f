"""Telling what a conversation's last assistant message is: a prefill to continue, or a reference reply to hide."""

import re
from collections import Counter
from collections.abc import Sequence

from llm_rl.config.schema import LastReply
from llm_rl.records import Row
from reward_models import grade
from reward_models.reasoning import REASONING_TAG, outside_reasoning

_FINAL_ANSWER = re.compile(r"\\boxed\{[^{}]+[{}]|####\s*\S|</answer>|\banswer(?: is:?|:)\s*[^\s:$\\<(]", re.IGNORECASE)
_OPEN_ENDING = re.compile(
    r"""(?:[:,=({\[]|: ?"|\b(?:is|are|the|equals|that)"""
    r"|<(?:think\w*|reasoning|thought|answer|solution|code)>|<think>\s*</think>)\s*\Z"
)
_MOST = 0.8
_OPENING_WORDS = re.compile(r"\s*+\D{0,20}?\s*")  # such as "Okay, let me think."


def kind_of_reply(message: Row, gold: str | None) -> LastReply | None:
    """Returns "prefill" or "reference", judging by this message alone, or None if it could be either."""
    text = message["content"]
    if message.get("prefix") or message.get("partial"):  # as some providers' APIs mark one
        return "prefill"
    if message.get("tool_calls") or not text.strip() or _FINAL_ANSWER.search(text):
        return "reference"
    if _stops_mid_reasoning(text):
        return None
    is_open = bool(_OPEN_ENDING.search(text[-100:]) or text.count("```") % 2 or outside_reasoning(text)[1])
    if gold and _states(text, gold):
        return None if is_open else "reference"
    return "prefill" if is_open else None


def common_prefill(replies: Sequence[tuple[Row, str | None]]) -> str | None:
    """Takes last replies with their gold answers. Returns their text if they all share one that must be a prefill.

    One text cannot be the finished reply to problems with different answers.
    """
    texts = {message["content"] for message, _ in replies}
    golds = sorted({gold for _, gold in replies if gold})
    if len(texts) != 1 or kind_of_reply(replies[0][0], None) == "reference":
        return None
    if not golds and len(replies) > 1 and _stops_mid_reasoning(replies[0][0]["content"]):
        return texts.pop()  # cut-off replies to different problems would not be identical
    differ = any(not grade(f"\\boxed{{{gold}}}", golds[0]).reward for gold in golds[1:])  # in value, not spelling
    return texts.pop() if differ else None


def kind_of_replies(replies: Sequence[tuple[Row, str | None]], in_transcripts: bool) -> LastReply | None:
    """Takes a sample of last replies with their gold answers. Returns their kind, or None to judge them row by row.

    `in_transcripts` says that the column has a name for whole conversations, such as `messages`.
    """
    kinds = Counter(kind_of_reply(*pair) for pair in replies)
    has_gold = any(gold for _, gold in replies)
    if kinds["reference"] > max(kinds[None], _MOST * (kinds["reference"] + kinds["prefill"])):
        return "reference"  # the others are references too, but wrong, cut off or worded differently
    unfinished = sum(kind_of_reply(*pair) is None and _stops_mid_reasoning(pair[0]["content"]) for pair in replies)
    may_be_prefills = kinds["prefill"] + unfinished
    if in_transcripts and may_be_prefills <= (1 - _MOST) * len(replies) and (kinds["reference"] or not has_gold):
        return "reference"
    return None


def _stops_mid_reasoning(text: str) -> bool:
    """Whether it ends inside a reasoning block, past its opening words. A reference reply that was cut off does too."""
    if not outside_reasoning(text)[1]:
        return False
    *_, opening_tag = REASONING_TAG.finditer(text)
    return not _OPENING_WORDS.fullmatch(text, opening_tag.end())


def _states(text: str, gold: str) -> bool:
    """Whether the text contains the gold answer as a whole word or number."""
    pattern = rf"(?<![\w.]){re.escape(gold.replace(',', ''))}(?!\w|\.\d)"
    return re.search(pattern, text.replace(",", ""), re.IGNORECASE if len(gold) > 1 else re.NOFLAG) is not None
