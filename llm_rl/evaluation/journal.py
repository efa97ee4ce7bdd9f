"""Keeps sampled replies on disk until an evaluation ends, so that an interrupted one continues where it stopped."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from transformers.utils import cached_file

from llm_rl.policy.description import ModelDescription
from llm_rl.records import Episode, Group
from llm_rl.runs.folder import replace_text
from llm_rl.sampling.protocol import Request

_FORMAT = 2
"""It is hashed into each file's name, so that files in another format are ignored."""


class Journal:
    """Holds a file of replies for each batch of requests.

    A file's name is a hash of the requests and of `sampler`, a string that identifies the weights, back end and dtype.
    So a changed model or setting never finds an old file.
    """

    def __init__(self, report: Path | None) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._folder = Path(f"{report}.partial") if report else cache / "llm-rl"
        self._used: set[Path] = set()

    def read(self, sampler: str, requests: Sequence[Request]) -> list[Group] | None:
        """Returns the stored groups for this batch, or None if it has not been sampled."""
        if not (path := self._path(sampler, requests)).exists():
            return None
        stored = zip(requests, json.loads(path.read_bytes()), strict=True)
        return [Group(request.prompt, [Episode(*fields) for fields in rows], 0) for request, rows in stored]

    def write(self, sampler: str, requests: Sequence[Request], groups: Sequence[Group]) -> None:
        """Stores a batch's groups, without their log-probabilities."""
        rows: list[object] = [[(e.token_ids, [], e.stop_reason) for e in group.episodes] for group in groups]
        replace_text(self._path(sampler, requests), json.dumps(rows))

    def discard(self) -> None:
        """Deletes the files that this evaluation read or wrote."""
        for path in self._used:
            path.unlink(missing_ok=True)
        with suppress(OSError):  # another evaluation may have files in it
            self._folder.rmdir()

    def _path(self, sampler: str, requests: Sequence[Request]) -> Path:
        asked = [
            (r.prompt.token_ids, r.count, r.max_new_tokens, r.temperature, r.top_p, r.seed, r.stop) for r in requests
        ]
        path = self._folder / f"{hashlib.sha256(repr((_FORMAT, sampler, asked)).encode()).hexdigest()}.json"
        self._used.add(path)
        return path


def weights_stamp(model: ModelDescription) -> str:
    """Returns a string that changes whenever the model's weights may have changed."""
    stamps = []
    for name in filter(None, (model.base, model.adapter)):
        # A hub model's snapshot folder is named by its commit.
        file = cached_file(
            name, "adapter_config.json" if name == model.adapter else "config.json", revision=model.revisions.get(name)
        )
        folder = Path(file).parent
        files = sorted(path for path in folder.iterdir() if path.is_file()) if Path(name).is_dir() else []
        stamps.append((str(folder), [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]))
    return repr(stamps)
