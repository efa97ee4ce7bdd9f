"""From rows to tokenised prompts with gold answers."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from llm_rl.config import DataConfig
from llm_rl.data.sources import Row
from llm_rl.errors import InputError
from llm_rl.records import Messages, Prompt

log = logging.getLogger(__name__)

GoldReader = Callable[[Any], str | None]
"""From an answer column's value to the gold answer, or None where it is unusable."""

_COLUMNS = {"prompt": ("prompt", "messages", "question", "problem"), "answer": ("answer", "solution")}


@dataclass(frozen=True)
class PromptBuilder:
    config: DataConfig
    tokenizer: Any
    max_tokens: int
    read_gold: GoldReader | None
    """None where no reward needs a gold answer."""

    def __post_init__(self) -> None:
        template = str(self.tokenizer.chat_template) if self.config.chat_template else ""
        for name in self.config.chat_template_args:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                raise InputError(
                    f"data.chat_template_args has '{name}', which no chat template in use reads. Remove it."
                )

    def build(self, rows: Sequence[Row], key: str) -> list[Prompt]:
        """Drops and counts unusable rows. `key` is the recipe's name for the source."""
        if not rows:
            raise InputError(f"{key} has no rows. Give it a dataset with at least one prompt.")
        names = list(dict.fromkeys(name for row in rows for name in row))
        prompt_column = _column("prompt", self.config.prompt_column, names, key, required=True)
        answer_column = _column("answer", self.config.answer_column, names, key, required=bool(self.read_gold))
        prompts, dropped = [], defaultdict(list)
        for number, row in enumerate(rows, start=1):
            content = _content(row.get(prompt_column))
            answer = (self.read_gold or _text)(row.get(answer_column))
            if content is None:
                dropped[f"no text or messages in '{prompt_column}' (see data.prompt_column)"].append(number)
            elif self.read_gold and answer is None:
                dropped[f"no usable gold answer in '{answer_column}' (see data.answer_column)"].append(number)
            elif len(token_ids := self.encode(content, f"{key}, row {number}")) > self.max_tokens:
                reason = f"a prompt over {self.max_tokens} tokens (see data.max_prompt_tokens, sampling.max_new_tokens)"
                dropped[reason].append(number)
            else:
                columns = {name: row.get(name) for name in names}
                prompts.append(Prompt(content, token_ids, answer, columns))
        reasons = "; ".join(f"{len(numbers)} with {why}, first row {numbers[0]}" for why, numbers in dropped.items())
        if not prompts:
            raise InputError(f"{key} has no usable row: {reasons}.")
        if dropped:
            log.warning("%s: dropped %d of %d rows: %s.", key, len(rows) - len(prompts), len(rows), reasons)
        return prompts

    def encode(self, content: str | Messages, origin: str = "the prompt") -> list[int]:
        config, tokenizer = self.config, self.tokenizer
        if not (config.chat_template and tokenizer.chat_template):
            if not isinstance(content, str):
                raise InputError(
                    f"{origin} is a conversation, which needs a chat template. "
                    "Use a chat model with data.chat_template=true, or give the prompts as text."
                )
            text = f"{config.system_prompt}\n\n{content}" if config.system_prompt else content
            token_ids = tokenizer(text, verbose=False)["input_ids"]
            # The text may spell out the BOS token that the tokenizer adds.
            return token_ids[1:] if token_ids[:2] == [tokenizer.bos_token_id] * 2 else token_ids
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if config.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": config.system_prompt}, *messages]
        try:
            text = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **config.chat_template_args
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refuses {origin}: {error}. "
                "Check its roles, data.system_prompt and data.chat_template_args."
            ) from None
        # The template writes every special token itself.
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _column(role: str, chosen: str | None, names: list[str], key: str, required: bool) -> str:
    if chosen in names:
        return chosen
    for candidate in () if chosen else _COLUMNS[role]:
        matches = [name for name in names if name.strip().lower() == candidate]
        if len(matches) > 1:
            raise InputError(f"{key} has both '{matches[0]}' and '{matches[1]}'. Choose one with data.{role}_column.")
        if matches:
            return matches[0]
    if chosen or required:
        wanted = f"column '{chosen}'" if chosen else f"{role} column"
        raise InputError(f"{key} has no {wanted}. Set data.{role}_column to one of: {', '.join(names)}.")
    return ""


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _content(value: Any) -> str | Messages | None:
    if isinstance(value, str):
        return value if value.strip() and _is_text(value) else None
    if not isinstance(value, list) or not all(_is_message(message) for message in value):
        return None
    # A conversation that ends with the assistant's reply would show the policy its answer.
    messages = list(value)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages or None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and _is_text(value.get("role")) and _is_text(value.get("content"))


def _is_text(value: Any) -> bool:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)
