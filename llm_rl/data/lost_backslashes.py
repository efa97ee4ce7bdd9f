r"""Restoring LaTeX backslashes that were read as escapes, as when `\times` became a tab followed by `imes`."""

from llm_rl.records import Messages
from reward_models.backslashes import with_backslashes


def has_lost_backslashes(content: str | Messages) -> bool:
    """Whether `prompt_with_backslashes` would change the prompt. The cheap checks come first."""
    text = content if isinstance(content, str) else " ".join([message["content"] for message in content])
    return not text.isprintable() and with_backslashes(text) != text and prompt_with_backslashes(content) != content


def prompt_with_backslashes(content: str | Messages) -> str | Messages:
    """Returns the text or conversation with its backslashes restored. Tool results are left as they are."""
    if isinstance(content, str):
        return with_backslashes(content)
    return [m if m["role"] == "tool" else m | {"content": with_backslashes(m["content"])} for m in content]
