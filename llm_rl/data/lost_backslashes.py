"""Restoring the lost backslashes of a prompt, whether it is a text or a conversation."""

from llm_rl.records import Messages
from reward_models.backslashes import with_backslashes


def has_lost_backslashes(content: str | Messages) -> bool:
    text = content if isinstance(content, str) else " ".join([message["content"] for message in content])
    return not text.isprintable() and with_backslashes(text) != text and prompt_with_backslashes(content) != content


def prompt_with_backslashes(content: str | Messages) -> str | Messages:
    """As `with_backslashes`, for a text or a conversation. What a tool returned stays as it is."""
    if isinstance(content, str):
        return with_backslashes(content)
    return [m if m["role"] == "tool" else m | {"content": with_backslashes(m["content"])} for m in content]
