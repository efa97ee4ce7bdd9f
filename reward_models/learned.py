"""A transformers sequence classifier as a reward."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from reward_models.functions import RewardError, as_messages, text_of

_BATCH_TOKENS = 8192
_MAX_TOKENS = 8192


class LearnedReward:
    """Scores replies with a sequence classifier.

    A model with one output gives its logit, and a model with several gives the probability of `label`.
    """

    def __init__(self, name: str, label: str | None = None, device: str | None = None) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self.__name__, self._name, self._device = name.rstrip("/").rpartition("/")[2], name, device
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise RewardError(f"Cannot load the reward model '{name}': {str(error).splitlines()[0]}") from None
        if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or []):
            raise RewardError(f"The reward model '{name}' is not a sequence classifier. Name one that is.")
        labels = [config.id2label[index] for index in range(config.num_labels)]
        if (label is not None or len(labels) > 1) and label not in labels:
            raise RewardError(f"Set the label of the reward model '{name}' to the one to reward: {', '.join(labels)}.")
        self._label = labels.index(label) if len(labels) > 1 else None
        limits = (_MAX_TOKENS, self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None))
        self._max_tokens = min(filter(None, limits))
        self._pad_id = getattr(config, "pad_token_id", None)
        self._tokenizer.truncation_side = "left"  # a reply's end matters most

    @cached_property
    def _model(self) -> Any:
        import torch
        from transformers import AutoModelForSequenceClassification

        device = self._device or ("cuda" if torch.cuda.is_available() else "cpu")
        dtype = torch.float32 if device == "cpu" else "auto"
        # Hub kernels would need a network.
        model, report = AutoModelForSequenceClassification.from_pretrained(
            self._name, dtype=dtype, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):  # transformers would score with random ones
            raise RewardError(f"The reward model '{self._name}' has no weights for {missing[0]}. Name a whole one.")
        return model.to(device).eval()

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        encoded = [self._encode(prompt, text_of(reply)) for prompt, reply in zip(prompts, completions, strict=True)]
        waiting = sorted(range(len(encoded)), key=lambda index: -len(encoded[index]["input_ids"]))
        scores: dict[int, float] = {}
        while waiting:
            # Without a pad token, a decoder cannot tell where a padded row ends.
            size = 1 if self._pad_id is None else max(1, _BATCH_TOKENS // len(encoded[waiting[0]]["input_ids"]))
            batch, waiting = waiting[:size], waiting[size:]
            scores.update(zip(batch, self._score([encoded[index] for index in batch]), strict=True))
        return [scores[index] for index in range(len(encoded))]

    def _encode(self, prompt: Any, reply: str) -> Any:
        options = {"truncation": True, "max_length": self._max_tokens}
        if not self._tokenizer.chat_template:
            return self._tokenizer(text_of(prompt), reply, **options)
        messages = as_messages(prompt)
        text = self._tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": reply}], tokenize=False)
        return self._tokenizer(text, add_special_tokens=False, **options)

    def _score(self, rows: list[Any]) -> list[float]:
        import torch

        inputs = {
            key: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row[key]) for row in rows],
                batch_first=True,
                padding_value=(self._pad_id or 0) if key == "input_ids" else 0,
            ).to(self._model.device)
            for key in rows[0]
        }
        with torch.no_grad():
            logits = self._model(**inputs).logits.float()
        return (logits[:, 0] if self._label is None else logits.softmax(-1)[:, self._label]).tolist()
