"""Reading a log while a run writes it."""

import json
from contextlib import suppress
from pathlib import Path

from llm_rl.records import Row

_COMPARED_BYTES = 2048


class FollowedLog:
    def __init__(self, path: Path, key: str = "step") -> None:
        """A line without `key` is no row."""
        self._path, self._key, self._offset, self._last_bytes = path, key, 0, b""

    def read_on(self) -> tuple[bool, list[Row]]:
        """Whether the rows read so far are void, as after a resume, and the whole rows that follow."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last_bytes))
                if is_void := file.read(len(self._last_bytes)) != self._last_bytes:
                    self._offset, self._last_bytes = file.seek(0), b""
                text = file.read()
        except FileNotFoundError:
            is_void, self._offset, self._last_bytes, text = self._offset > 0, 0, b"", b""
        text = text[: text.rfind(b"\n") + 1]
        self._offset += len(text)
        self._last_bytes = (self._last_bytes + text[-_COMPARED_BYTES:])[-_COMPARED_BYTES:]
        rows = []
        for line in text.splitlines():
            with suppress(ValueError):  # one damaged line must not hide the rest
                rows.append(json.loads(line))
        return is_void, [row for row in rows if isinstance(row, dict) and self._key in row]
