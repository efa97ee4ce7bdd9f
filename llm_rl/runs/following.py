"""Reading a log while a run writes it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from llm_rl.records import Row

_COMPARED_BYTES = 2048


class FollowedLog:
    """Reads the new rows of a JSON Lines log on each call, and notices when the log has been rewritten."""

    def __init__(self, path: Path, key: str = "step") -> None:
        """Lines without `key` are skipped."""
        self._path = path
        self._key = key
        self._offset = 0
        self._fingerprint: tuple[int, bytes, bytes] | None = None

    def read_on(self) -> tuple[bool, list[Row]]:
        """Returns whether to discard the rows read earlier, as after a resume, and the new complete rows."""
        try:
            with self._path.open("rb") as file:
                if is_void := self._offset > 0 and self._fingerprint_of(file) != self._fingerprint:
                    self._offset = 0
                file.seek(self._offset)
                text = file.read()
                text = text[: text.rfind(b"\n") + 1]
                self._offset += len(text)
                self._fingerprint = self._fingerprint_of(file)
        except FileNotFoundError:
            is_void = self._offset > 0
            self._offset = 0
            text = b""
        rows = []
        for line in text.splitlines():
            with suppress(ValueError):  # one damaged line must not hide the rest
                rows.append(json.loads(line))
        return is_void, [row for row in rows if isinstance(row, dict) and self._key in row]

    def _fingerprint_of(self, file: BinaryIO) -> tuple[int, bytes, bytes]:
        """Identifies the part read so far. A rewritten log may reuse an inode, so its two ends are compared too."""
        descriptor = file.fileno()
        size = min(self._offset, _COMPARED_BYTES)
        first, last = (os.pread(descriptor, size, start) for start in (0, self._offset - size))
        return os.fstat(descriptor).st_ino, first, last
