"""Samples kept on the disk until an evaluation ends, so that an interrupted one goes on where it stopped."""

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
"""Part of each file's name, so that files in another format are sampled again."""


class Journal:
    """A file is named by all that decides its samples, so a changed model or setting never finds an old one."""

    def __init__(self, report: Path | None) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._folder = Path(f"{report}.partial") if report else cache / "llm-rl"
        self._used: set[Path] = set()

    def read(self, sampler: str, requests: Sequence[Request]) -> list[Group] | None:
        if not (path := self._path(sampler, requests)).exists():
            return None
        stored = zip(requests, json.loads(path.read_bytes()), strict=True)
        return [Group(request.prompt, [Episode(*fields) for fields in rows], 0) for request, rows in stored]

    def write(self, sampler: str, requests: Sequence[Request], groups: Sequence[Group]) -> None:
        rows: list[object] = [[(c.token_ids, [], c.stop_reason) for c in group.episodes] for group in groups]
        replace_text(self._path(sampler, requests), json.dumps(rows))

    def discard(self) -> None:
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
    """Changes whenever the weights may have."""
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
