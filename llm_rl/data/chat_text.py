"""Applying the model's chat template to a prompt, and making sure that the template drops no part of it."""

import json
import logging
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from llm_rl.config.schema import DataConfig
from llm_rl.data.cells import without_nulls
from llm_rl.errors import InputError, briefly
from llm_rl.records import Messages, Prompt, Row
from reward_models.functions import as_messages

log = logging.getLogger(__name__)

_REFUSALS = (TemplateError, TypeError, ValueError)
_PROBE = "zq7probe"
_QUESTION = {"role": "user", "content": "?"}
_EMPTY_REASONING = re.compile(r"(?:<think>\s*)?(?:</think>\s*)?\Z")


def with_system_prompt(content: str | Messages, system_prompt: str | None) -> Messages:
    """Returns the content as messages, with `system_prompt` in front unless they already start with one."""
    messages = as_messages(content)
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


class ChatText:
    """Turns prompts into text with a tokenizer's chat template. Tools that it cannot show are written as JSON."""

    def __init__(self, config: DataConfig, tokenizer: Any) -> None:
        self._config, self._tokenizer = config, tokenizer

    def before_reply(self, prompt: Prompt) -> str:
        """Returns the text up to where the reply starts. The caller appends the prompt's prefill."""
        messages = without_nulls(with_system_prompt(prompt.content, self._config.system_prompt))
        if "developer" not in str(self._tokenizer.chat_template):  # OpenAI's newer name for the system role
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        tools = prompt.tools
        if tools and not self._shows_tools:
            messages, tools = _with_tools_as_text(messages, tools), None
        if any(message.get("tool_calls") for message in messages) and not self._shows_tool_calls:
            messages = [_with_calls_as_text(message) for message in messages]
        try:
            if prompt.prefill:
                return self._before_prefill(messages, tools, prompt.prefill)
            return self._apply(messages, tools, add_generation_prompt=True)
        except _REFUSALS as error:
            raise InputError(
                f"The model's chat template rejects {prompt.origin}: {briefly(error)}. "
                "Check its roles, data.system_prompt and data.chat_template_args."
            ) from None

    def check_roles(self, prompt: Prompt) -> None:
        """Raises InputError if the template would skip one of the conversation's messages."""
        messages = [m | {"content": f"{_PROBE}{index}."} for index, m in enumerate(as_messages(prompt.content))]
        text = self.before_reply(replace(prompt, content=messages))
        for message in messages:
            if message["content"] not in text and not message.get("tool_calls"):
                raise InputError(
                    f"The model's chat template leaves out the '{message['role']}' message of {prompt.origin}. "
                    "Give it a role that the template knows, or use another model."
                )

    def is_applied_to(self, prompt: Prompt) -> bool:
        """Whether the prompt's text already ends with this template's generation prompt."""
        ending = self._ending
        return bool(ending) and as_messages(prompt.content)[-1]["content"].rstrip().endswith(ending)

    def _before_prefill(self, messages: Messages, tools: list[Row] | None, prefill: str) -> str:
        """Returns the text up to where the prefill starts.

        The template gets a placeholder for the prefill, because some templates trim a message or remove its reasoning.
        """
        text = self._apply([*messages, {"role": "assistant", "content": _PROBE}], tools, add_generation_prompt=False)
        if _PROBE not in text:
            raise ValueError("it does not write a last assistant message, so the model cannot continue one")
        text = text[: text.rindex(_PROBE)]
        # If the prefill opens its own reasoning block, remove any empty one that the template wrote.
        return text[:-40] + _EMPTY_REASONING.sub("", text[-40:]) if "<think>" in prefill else text

    def _apply(self, messages: Messages, tools: list[Row] | None, add_generation_prompt: bool) -> str:
        arguments = self._config.chat_template_args | ({"tools": tools} if tools else {})
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **arguments
        )

    def _probe(self, messages: Messages, tools: list[Row] | None = None) -> str:
        """Returns what the template makes of these messages, or "" if it rejects them."""
        try:
            return self._apply(messages, tools, add_generation_prompt=True)
        except _REFUSALS:
            return ""

    @cached_property
    def _ending(self) -> str:
        """What the template writes after the last question, or "" if that has no special token to recognise it by."""
        ending = self._probe([{"role": "user", "content": _PROBE}]).partition(_PROBE)[2].strip()
        return ending if any(token.content in ending for token in self._tokenizer.added_tokens_decoder.values()) else ""

    @cached_property
    def _shows_tools(self) -> bool:
        function = {"name": _PROBE, "description": ".", "parameters": {"type": "object", "properties": {}}}
        if not (shows := _PROBE in self._probe([_QUESTION], [{"type": "function", "function": function}])):
            log.warning("The model's chat template has no place for tools, so they go before the prompt as JSON.")
        return shows

    @cached_property
    def _shows_tool_calls(self) -> bool:
        call = {"id": "call00001", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "."}
        text = self._probe([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result])
        if not (shows := _PROBE in text):
            log.warning(
                "The model's chat template has no place for tool calls, so they go in their messages as JSON, "
                "and their results become the user's messages."
            )
        return shows


def _with_tools_as_text(messages: Messages, tools: list[Row]) -> Messages:
    """Lists the tools in the first message, whatever its role, because some templates take no system prompt."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False, default=str) for tool in tools)
    return [messages[0] | {"content": f"Tools:\n{listed}\n\n{messages[0]['content']}"}, *messages[1:]]


def _with_calls_as_text(message: Row) -> Row:
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
    role = "user" if message["role"] == "tool" else message["role"]
    return {"role": role, "content": "\n".join(filter(None, [message["content"], *calls]))}
