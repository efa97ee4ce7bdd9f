"""The service's SQLite database, which has one row for each file, job and event."""

import json
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llm_rl.errors import InputError
from llm_rl.records import Row
from llm_rl.service.refusals import Refusal

FORMAT_VERSION = 1
UNFINISHED = ("queued", "running", "paused")

Kind = Literal["file", "fine_tuning.job", "evaluation.job", "fine_tuning.job.event"]

_SCHEMA = f"""
BEGIN;
CREATE TABLE objects (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    owner TEXT NOT NULL,
    shown TEXT,  -- null once deleted: the row stays, because a client may be paging from it
    private TEXT NOT NULL
);
CREATE INDEX by_kind ON objects (kind, owner, number);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass
class Record:
    """A file, job or event. `shown` is the object that the API returns, and `private` is for the service alone.

    For example: `Record({"id": "file-1a", "object": "file", ...}, {"path": "files/file-1a.jsonl"})`.
    """

    shown: Row
    private: Row

    @property
    def id(self) -> str:
        return self.shown["id"]

    @property
    def is_active(self) -> bool:
        """Whether this job is unfinished or may still have a process."""
        return self.shown["status"] in UNFINISHED or self.private["devices"] is not None


def new_id(prefix: str) -> str:
    """Returns a random id, such as "file-1a2b..." for the prefix "file"."""
    return f"{prefix}-{secrets.token_hex(12)}"


def new_object(kind: Kind, id: str, **fields: Any) -> Row:
    """Returns an API object with these fields, created now."""
    return {"id": id, "object": kind, "created_at": int(time.time()), **fields}


class Store:
    """Reads and writes the `Record`s in the database at `path`. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.RLock()
        try:
            self._database = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot open {path}: {error}. Restore it, or give another --dir.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer llm-rl (format {version}). Upgrade llm-rl.")
        if not version:
            self._database.executescript(_SCHEMA)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Makes the block's changes atomic. A nested block joins the outer one."""
        with self._lock:
            if self._database.in_transaction:
                yield
                return
            self._database.execute("BEGIN IMMEDIATE")
            with self._database:
                yield

    def add(self, record: Record, owner: str = "") -> None:
        """Inserts the record, unless its id exists already. An event's `owner` is its job's id."""
        values = record.id, record.shown["object"], owner, json.dumps(record.shown), json.dumps(record.private)
        self._run("INSERT OR IGNORE INTO objects (id, kind, owner, shown, private) VALUES (?, ?, ?, ?, ?)", values)

    def save(self, record: Record) -> None:
        """Stores the changes to an existing record."""
        values = json.dumps(record.shown), json.dumps(record.private), record.id
        self._run("UPDATE objects SET shown = ?, private = ? WHERE id = ?", values)

    def delete(self, id: str) -> None:
        self._run("UPDATE objects SET shown = NULL WHERE id = ?", [id])

    def delete_events(self, job_id: str) -> None:
        self._run("DELETE FROM objects WHERE kind = 'fine_tuning.job.event' AND owner = ?", [job_id])

    def get(self, kind: Kind, id: str, param: str | None = None) -> Record:
        """Returns the record. Without one, it raises Refusal: 400 if the request's field `param` named it, else 404."""
        if found := self._select("kind = ? AND id = ?", [kind, id]):
            return found[0]
        raise Refusal(400 if param else 404, f"There is no {kind.rpartition('.')[2]} {id[:100]!r}.", param, "not_found")

    def all(self, kind: Kind) -> list[Record]:
        """Returns all records of a kind, oldest first."""
        return self._select("kind = ? ORDER BY number", [kind])

    def active_jobs(self) -> list[Record]:
        """Returns the jobs that are unfinished or may still have a process, oldest first."""
        active = "json_extract(shown, '$.status') IN (?, ?, ?) OR json_extract(private, '$.devices') IS NOT NULL"
        kinds = "kind IN ('fine_tuning.job', 'evaluation.job')"
        return self._select(f"{kinds} AND ({active}) ORDER BY number", UNFINISHED)

    def page(
        self,
        kind: Kind,
        after: str | None,
        limit: int,
        owner: str = "",
        newest_first: bool = True,
        having: Sequence[tuple[str, str, str | None]] = (),
    ) -> Row:
        """Returns one page of a list: up to `limit` objects that follow the id `after`.

        Each filter in `having` is a JSON path, a key and a value, such as `("$.metadata", "team", "math")`.
        """
        where = "kind = ? AND owner = ?"
        values: list[Any] = [kind, owner]
        if after:
            if not (cursor := self._run("SELECT number FROM objects WHERE kind = ? AND id = ?", [kind, after])):
                raise Refusal(400, f"after must be the id of an item of this list (got {after[:100]!r}).", "after")
            where += f" AND number {'<' if newest_first else '>'} ?"
            values += cursor[0]
        for condition in having:
            where += " AND EXISTS (SELECT 1 FROM json_each(shown, ?) WHERE key = ? AND value IS ?)"
            values += condition
        order = f"ORDER BY number {'DESC' if newest_first else 'ASC'} LIMIT ?"
        return listing([record.shown for record in self._select(f"{where} {order}", [*values, limit + 1])], limit)

    def add_event(
        self, job_id: str, message: str, level: str = "info", data: Row | None = None, id: str | None = None
    ) -> None:
        """Adds an event to the job, unless one with this `id` exists already."""
        fields = {"level": level, "message": message, "data": data or {}, "type": "metrics" if data else "message"}
        self.add(Record(new_object("fine_tuning.job.event", id or new_id("ftevent"), **fields), {}), job_id)

    def _select(self, where: str, values: Sequence[Any]) -> list[Record]:
        rows = self._run(f"SELECT shown, private FROM objects WHERE shown IS NOT NULL AND {where}", values)
        return [Record(json.loads(shown), json.loads(private)) for shown, private in rows]

    def _run(self, statement: str, values: Sequence[Any]) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()


def listing(items: list[Row], limit: int) -> Row:
    """Returns the first `limit` items as a list in OpenAI's format."""
    data = items[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > limit}
