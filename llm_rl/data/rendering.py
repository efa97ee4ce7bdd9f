"""From a prompt's text or messages to exactly the token ids that the model expects."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jinja2 import TemplateError

from llm_rl.config import DataConfig
from llm_rl.data.problems import Problems
from llm_rl.errors import InputError
from llm_rl.records import Messages, Prompt
from reward_models.functions import as_messages

_MEASURED_PROMPTS = 2048
_BATCH = 256
_SLACK_TOKENS = 8


def with_system_prompt(content: str | Messages, system_prompt: str | None) -> Messages:
    messages = as_messages(content)
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


@dataclass(frozen=True)
class Renderer:
    config: DataConfig
    tokenizer: Any

    def __post_init__(self) -> None:
        template = str(self.tokenizer.chat_template) if self.config.chat_template else ""
        for name in self.config.chat_template_args:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                raise InputError(f"data.chat_template_args has '{name}', which the chat template never reads.")

    def tokenised(self, prompts: list[Prompt]) -> list[Prompt]:
        if not prompts:
            return []
        chat = bool(self.config.chat_template and self.tokenizer.chat_template)
        texts = [self._chat(prompt) if chat else self._plain(prompt) for prompt in prompts]
        # A chat template writes every special token itself, and plain text may spell out the BOS token.
        rows = self.tokenizer(texts, add_special_tokens=not chat, verbose=False)["input_ids"]
        twice = [self.tokenizer.bos_token_id] * 2
        return [
            replace(p, token_ids=ids[1:] if ids[:2] == twice else ids) for p, ids in zip(prompts, rows, strict=True)
        ]

    def within(self, problems: Problems, max_tokens: int) -> tuple[Problems, int]:
        """The problems that fit, and a bound on their lengths.

        A token covers at least one byte, so only the longest texts of a large dataset have to be tokenised.
        """
        blanks = [replace(shape, content=_blank(shape.content)) for shape in problems.shapes]
        overhead = max((len(prompt.token_ids) for prompt in self.tokenised(blanks)), default=0) + _SLACK_TOKENS
        bounds = problems.entries["size"].astype(np.int64) + overhead
        order, too_long, longest = np.argsort(-bounds, kind="stable"), [], 0
        for start in range(0, len(order), _BATCH):
            bound = int(bounds[order[start]])
            if bound <= longest or (bound <= max_tokens and start >= _MEASURED_PROMPTS):
                longest = max(longest, bound)
                break
            batch = order[start : start + _BATCH].tolist()
            for index, prompt in zip(batch, self.tokenised([problems[index] for index in batch]), strict=True):
                if len(prompt.token_ids) > max_tokens:
                    too_long.append(index)
                else:
                    longest = max(longest, len(prompt.token_ids))
        reason = f"a prompt over {max_tokens} tokens (see data.max_prompt_tokens, sampling.max_new_tokens)"
        return problems.drop(too_long, reason), longest

    def _plain(self, prompt: Prompt) -> str:
        if not isinstance(prompt.content, str):
            raise InputError(
                f"{prompt.origin} is a conversation, which needs a chat template. "
                "Use a chat model with data.chat_template=true, or give the prompts as text."
            )
        return "\n\n".join(filter(None, (self.config.system_prompt, prompt.content)))

    def _chat(self, prompt: Prompt) -> str:
        messages = with_system_prompt(prompt.content, self.config.system_prompt)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self.config.chat_template_args
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refuses {prompt.origin}: {error}. "
                "Check its roles, data.system_prompt and data.chat_template_args."
            ) from None


def _blank(content: str | Messages) -> str | Messages:
    return "." if isinstance(content, str) else [message | {"content": "."} for message in content]
