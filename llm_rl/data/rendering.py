"""From a prompt's text or messages to exactly the token ids that the model expects."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from llm_rl.config.schema import DataConfig
from llm_rl.data.chat_text import ChatText, with_system_prompt
from llm_rl.data.problems import Problems
from llm_rl.data.templated import looks_templated
from llm_rl.errors import InputError
from llm_rl.records import Messages, Prompt
from reward_models.functions import as_messages

_MEASURED_PROMPTS = 2048
_BATCH = 256
# A tokenizer needs some hundred bytes of memory for each byte of text.
_BATCH_BYTES = 1 << 19
_PIECE_CHARACTERS = 1 << 15
_SLACK_TOKENS = 8


@dataclass(frozen=True)
class Renderer:
    """Tokenises prompts: with the model's chat template if there is one and it is switched on, else as plain text."""

    config: DataConfig
    tokenizer: Any

    def __post_init__(self) -> None:
        template = str(self.tokenizer.chat_template) if self.config.chat_template else ""
        for name in self.config.chat_template_args:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                raise InputError(f"data.chat_template_args has '{name}', which the chat template never reads.")

    def tokenised(self, prompts: list[Prompt]) -> list[Prompt]:
        """Returns the prompts with their token ids, which end with those of any prefill."""
        openings = [self._chat.before_reply(prompt) if self._chat else self._plain(prompt) for prompt in prompts]
        rows = self._encode([opening + prompt.prefill for opening, prompt in zip(openings, prompts, strict=True)])
        tokenised = []
        for prompt, opening, ids in zip(prompts, openings, rows, strict=True):
            start = _shared_length(ids, self._encode([opening])[0]) if prompt.prefill else len(ids)
            tokenised.append(replace(prompt, token_ids=ids, prefill_tokens=len(ids) - start))
        return tokenised

    def within(self, problems: Problems, max_tokens: int) -> tuple[Problems, int]:
        """Returns the problems whose prompts fit in `max_tokens`, and an upper bound on their lengths.

        A token covers at least one byte, so only the longest texts of a large dataset have to be tokenised.
        """
        blanks = [replace(p, content=_blank(p.content), tools=None, prefill=p.prefill[:1]) for p in problems.shapes]
        if self._chat:
            problems = _without_templated(problems, self._chat)
            for blank in blanks:
                self._chat.check_roles(blank)
        overhead = max((len(prompt.token_ids) for prompt in self.tokenised(blanks)), default=0) + _SLACK_TOKENS
        bounds = problems.entries["size"].astype(np.int64) + overhead
        order = np.argsort(-bounds, kind="stable")
        too_long = []
        start = longest = 0
        while start < len(order):
            bound = int(bounds[order[start]])
            if bound <= longest or (bound <= max_tokens and start >= _MEASURED_PROMPTS):
                longest = max(longest, bound)
                break
            batch = order[start : start + min(_BATCH, _BATCH_BYTES // bound + 1)].tolist()
            start += len(batch)
            prompts = {index: problems[index] for index in batch}
            prompts = {index: p for index, p in prompts.items() if not self._is_far_too_long(p, max_tokens)}
            lengths = dict(zip(prompts, [len(p.token_ids) for p in self.tokenised([*prompts.values()])], strict=True))
            too_long += [index for index in batch if lengths.get(index, max_tokens + 1) > max_tokens]
            longest = max([longest, *(length for length in lengths.values() if length <= max_tokens)])
        reason = f"a prompt over {max_tokens} tokens (see data.max_prompt_tokens, sampling.max_new_tokens)"
        return problems.drop(too_long, reason), longest

    @cached_property
    def _chat(self) -> ChatText | None:
        has_template = self.config.chat_template and self.tokenizer.chat_template
        return ChatText(self.config, self.tokenizer) if has_template else None

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        # A chat template writes every special token itself. Plain text may include a BOS token, which is then doubled.
        rows = self.tokenizer(texts, add_special_tokens=not self._chat, verbose=False)["input_ids"]
        twice = [self.tokenizer.bos_token_id] * 2
        return [ids[1:] if ids[:2] == twice else ids for ids in rows]

    def _is_far_too_long(self, prompt: Prompt, max_tokens: int) -> bool:
        """Counts a very long text's tokens a piece at a time, and stops as soon as they are too many."""
        if len(str(prompt.content)) + len(str(prompt.tools)) + len(prompt.prefill) <= _PIECE_CHARACTERS:
            return False
        text = (self._chat.before_reply(prompt) if self._chat else self._plain(prompt)) + prompt.prefill
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            count += len(self._encode([text[start : start + _PIECE_CHARACTERS]])[0]) - _SLACK_TOKENS
            if count > max_tokens:
                return True
        return False

    def _plain(self, prompt: Prompt) -> str:
        """Returns the prompt's text for a model with no chat template."""
        messages = with_system_prompt(prompt.content, self.config.system_prompt)
        roles = [message["role"] for message in as_messages(prompt.content)]
        is_text = isinstance(prompt.content, str) or roles == ["system", "user"]
        if prompt.tools or not (is_text or (roles == ["user"] and looks_templated(prompt.content))):
            raise InputError(
                f"{prompt.origin} {'has tools, which need' if prompt.tools else 'is a conversation, which needs'} a "
                "chat template. Use a chat model with data.chat_template=true, or give the prompts as text."
            )
        return "\n\n".join(message["content"] for message in messages)


def _without_templated(problems: Problems, chat: ChatText) -> Problems:
    """Drops prompts that have already been through a chat template. Raises InputError if most of them have."""
    templated = np.flatnonzero(problems.entries["is_templated"]).tolist()
    if len(templated) > len(problems) / 2 or (not templated and any(map(chat.is_applied_to, problems.shapes))):
        raise InputError(
            f"The prompts of {problems.table.name} have a chat template's marks in them, and the model's template "
            "would be applied on top. Set data.chat_template=false to send them as they are, or remove the marks."
        )
    return problems.drop(templated, "a chat template's marks in the prompt (see data.chat_template)")


def _shared_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _blank(content: str | Messages) -> str | Messages:
    """Returns the content with minimal texts, for measuring how many tokens the template adds."""
    if looks_templated(content):
        blank = "<|user|>"  # so that `looks_templated` stays true
        return blank if isinstance(content, str) else [message | {"content": blank} for message in content]
    return "." if isinstance(content, str) else [message | {"content": "."} for message in content]
