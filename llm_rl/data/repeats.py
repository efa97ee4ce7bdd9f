"""Hash keys that decide when two prompts count as the same problem. Run folders store them, so they must not change."""

import hashlib
import json

import numpy as np

from llm_rl.records import Messages, Row


def repeat_key(content: str | Messages) -> int:
    """Returns a hash of the question. It ignores differences in white space, and system prompts."""
    if isinstance(content, str):
        return _key(content)
    return _key(" ".join([message["content"] for message in content if message["role"] != "system"]))


def whole_key(question: int, content: str | Messages, tools: list[Row] | None, prefill: str) -> int:
    """Returns a hash of all that the model sees. `question` is the prompt's `repeat_key`.

    For a prompt with no system prompt, tools, tool calls or prefill, the two keys are equal.
    """
    if not (tools or prefill) and (isinstance(content, str) or len(content) == 1):
        return question
    messages = () if isinstance(content, str) else content
    rest = [message["content"] for message in messages if message["role"] == "system"]
    rest += [json.dumps(part, default=str) for message in messages if (part := message.get("tool_calls"))]
    if not (rest or tools or prefill):
        return question
    return _key(" ".join([str(question), *rest, json.dumps(tools, default=str), prefill]))


def problem_keys(questions: np.ndarray, wholes: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Takes each row's `repeat_key`, `whole_key` and answer hash (0 for no answer). Returns each row's problem key.

    A system prompt usually sets only the style, so the problem key is normally the `repeat_key`. But if rows with the
    same question have different answers, or none, their system prompts may hold the facts. Those rows get their
    `whole_key`.
    """
    if np.array_equal(questions, wholes):
        return questions
    _, firsts, groups = np.unique(questions, return_index=True, return_inverse=True)
    varies = np.bincount(groups, wholes != wholes[firsts][groups]) > 0
    matters = np.bincount(groups, (answers != answers[firsts][groups]) | (answers == 0)) > 0
    return np.where((varies & matters)[groups], wholes, questions)


def _key(text: str) -> int:
    # Splitting is the slow part, and most texts have no white space but single spaces.
    spaced = text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())
    return int.from_bytes(hashlib.blake2b(spaced.encode(), digest_size=8).digest())
