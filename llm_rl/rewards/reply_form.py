"""Finding out whether a reward function expects text or messages, when the dataset's prompts are text."""

from collections.abc import Iterator
from typing import Any


class WatchedText(str):
    """A string that records being used as a list of messages, as in `completion[0]["content"]`.

    Watching for the resulting exception is not enough, because a function may catch it and score every reply 0.
    """

    uses_as_messages: list[str]

    def __new__(cls, text: str, uses_as_messages: list[str] | None = None) -> "WatchedText":
        watched = super().__new__(cls, text)
        watched.uses_as_messages = [] if uses_as_messages is None else uses_as_messages
        return watched

    def __getitem__(self, key: Any) -> "WatchedText":
        if isinstance(key, str):
            self.uses_as_messages.append(key)
        return WatchedText(super().__getitem__(key), self.uses_as_messages)

    def __iter__(self) -> Iterator["WatchedText"]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name == "get":
            self.uses_as_messages.append(name)
        raise AttributeError(f"'str' object has no attribute '{name}'")
