"""Converting conversations and tools from the forms that datasets use to the form that chat templates take."""

import json
import re
from typing import Any

from llm_rl.data.cells import Unusable, decoded, is_empty, is_text, without_nulls
from llm_rl.records import Messages, Row

_PLAIN_ROLES = ("system", "user", "assistant", "tool")
_ROLES = {
    **{role: role for role in _PLAIN_ROLES},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_SPEAKER = rf"""['"](?:{"|".join(_ROLES)})['"]"""
_SAVED_AS_TEXT = re.compile(r"""\s*+[\[({][\s\[({]*+['"]""")
_NAMES_A_SPEAKER = re.compile(
    rf"""['"](?:role|from)['"]\s*+:\s*+{_SPEAKER}|^\s*+\[\s*+(?:[\[(]{_SPEAKER}|\{{\s*+['"](?:role|content)['"])""",
    re.IGNORECASE,
)


def is_conversation(value: Any) -> bool:
    """Whether the value is a list, a mapping, or messages that were saved as text, even if that is damaged."""
    if isinstance(value, str):
        return bool(_SAVED_AS_TEXT.match(value) and _NAMES_A_SPEAKER.search(value))
    return isinstance(value, list) or isinstance(decoded(value), list | dict)


def read_messages(value: Any) -> Messages:
    """Takes messages in OpenAI's or ShareGPT's form. Returns them with a `role` and a text `content` each."""
    messages = decoded(value)
    if isinstance(messages, dict):
        messages = messages["messages"] if messages.keys() == {"messages"} else [messages]
    if not isinstance(messages, list):
        raise Unusable("a list of messages that was saved as text and is cut off or damaged")
    return [_message(message) for message in messages]


def read_history(value: Any) -> Messages:
    """Takes earlier turns, as messages or as pairs of a question and its reply. Returns them as messages."""
    turns = decoded(value)
    if isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]
    return read_messages(turns)


def read_tools(value: Any) -> list[Row]:
    """Takes JSON schemas of functions, bare or wrapped. Returns each as `{"type": "function", "function": ...}`."""
    tools = decoded(value)
    wrapped = []
    for entry in tools if isinstance(tools, list) else [tools]:
        tool = without_nulls(decoded(entry))
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not _is_named_function(function):
            raise Unusable("tools that are not JSON schemas of named functions")
        function = {key: decoded(inner) if key == "parameters" else inner for key, inner in function.items()}
        function.pop("type", None)
        wrapped.append({"type": "function", "function": function})
    return wrapped


def _message(given: Any) -> Row:
    if isinstance(given, list | tuple) and len(given) == 2 and str(given[0]).lower() in _ROLES:
        given = {"role": given[0], "content": given[1]}
    if not isinstance(given, dict):
        raise Unusable("a prompt that is neither text nor messages with 'role' and 'content'")
    message = dict(given)
    if len(message) == 2 and message.get("role") in _PLAIN_ROLES and is_text(message.get("content")):
        return message  # the common case
    if "role" not in message and "from" in message:
        message = {"role": message.pop("from"), "content": message.pop("value", None), **message}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str):
        raise Unusable("a prompt that is neither text nor messages with 'role' and 'content'")
    if role == "function_call":  # ShareGPT has the call in place of the text
        message["tool_calls"] = content
        content = ""
    elif message.get("function_call"):
        message["tool_calls"] = message.pop("function_call")
    if not is_empty(calls := decoded(message.get("tool_calls"))):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        content = content or ""
    elif message.get("tool_calls"):  # such as NaN, or the text "[]"
        message["tool_calls"] = None
    return message | {"role": _ROLES.get(role.lower(), role), "content": _text(content)}


def _tool_call(call: Any) -> Row:
    """Returns the call with its arguments decoded. OpenAI stores them as JSON text, which a template would quote."""
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not _is_named_function(function):
        raise Unusable("a tool call that names no function")
    return call | {"function": function | {"arguments": decoded(function.get("arguments") or {})}}


def _is_named_function(function: Row) -> bool:
    return isinstance(function.get("name"), str) and is_text(json.dumps(function, ensure_ascii=False, default=str))


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise Unusable("a message that holds an image or other content besides text")
        content = "".join(map(str, parts))
    if not is_text(content):
        raise Unusable("a message without valid text as its 'content'")
    return content
