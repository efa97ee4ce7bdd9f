"""The routes under /v1/files, for uploads and result files."""

import re
import shutil
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, UploadFile
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field

from llm_rl.records import Row
from llm_rl.runs.folder import flush_to_disk
from llm_rl.service.host import Host
from llm_rl.service.refusals import Refusal
from llm_rl.service.requests import Paging
from llm_rl.service.results import file_record, run_of
from llm_rl.service.store import Record, Store, new_id

MAX_UPLOADS = 10_000
MAX_STORED_BYTES = 100 << 30

_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|xlsx|parquet)$", re.IGNORECASE)


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: UploadFile
    purpose: Literal["fine-tune", "evals"]


class FilePaging(Paging):
    limit: Annotated[int, Field(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


def file_routes(host: Host, store: Store) -> APIRouter:
    router = APIRouter(prefix="/v1/files", tags=["Files"])

    @router.post("")
    def upload_file(upload: Annotated[Upload, Form(media_type="multipart/form-data")]) -> Row:
        """Uploads data as .jsonl, .json, .csv, .tsv, .xlsx or .parquet. A name with no extension is read as .jsonl."""
        name = upload.file.filename or "upload"
        size = upload.file.size or 0
        if len(name) > 255 or not name.isprintable() or re.search(r"(^|[/\\])\.\.([/\\]|$)", name):
            raise Refusal(400, "A file's name has up to 255 printable characters, and cannot climb with '..'.", "file")
        name = re.split(r"[/\\]", name)[-1] or "upload"
        if not (suffix := _SUFFIX.search(name)) and "." in name:
            raise Refusal(400, "Upload a .jsonl, .json, .csv, .tsv, .xlsx or .parquet file, not compressed.", "file")
        if not size:
            raise Refusal(400, "The file is empty.", "file")
        sizes = [file.shown["bytes"] for file in store.all("file") if file.shown["purpose"] != "fine-tune-results"]
        if len(sizes) >= MAX_UPLOADS or sum(sizes) + size > MAX_STORED_BYTES:
            message = f"The service keeps {MAX_UPLOADS:,} uploads and {MAX_STORED_BYTES >> 30} GiB. Delete some."
            raise Refusal(413, message, "file", "storage_full")
        file_id = new_id("file")
        path = host.folder / "files" / (file_id + (suffix[0].lower() if suffix else ".jsonl"))
        try:
            with path.open("wb") as stored:
                shutil.copyfileobj(upload.file.file, stored)
            flush_to_disk(path)
            flush_to_disk(path.parent)
            store.add(record := file_record(file_id, path, name, upload.purpose, host))
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return record.shown

    @router.get("")
    def list_files(query: Annotated[FilePaging, Query()]) -> Row:
        having = [("$", "purpose", query.purpose)] if query.purpose else []
        return store.page("file", query.after, query.limit, newest_first=query.order == "desc", having=having)

    @router.get("/{file_id}")
    def retrieve_file(file_id: str) -> Row:
        return store.get("file", file_id).shown

    @router.get("/{file_id}/content", response_class=FileResponse)
    def download_file(file_id: str) -> FileResponse:
        return download(store.get("file", file_id), host)

    @router.delete("/{file_id}")
    def delete_file(file_id: str) -> Row:
        """Deletes a file, unless an unfinished job needs it, or a failed job that has checkpoints to resume from."""
        with store.transaction():
            file = store.get("file", file_id)
            for job in store.active_jobs():
                if file_id in job.private["inputs"] and job.shown["finished_at"] is None:
                    raise Refusal(409, f"The job {job.id} needs this file. Cancel it first.", code="file_in_use")
            for job in store.all("fine_tuning.job"):
                failed_with_file = file_id in job.private["inputs"] and job.shown["status"] == "failed"
                if failed_with_file and run_of(job, host).checkpoint_steps():
                    message = f"The failed job {job.id} needs this file to resume. First delete its checkpoints."
                    raise Refusal(409, message, code="file_in_use")
            (host.folder / file.private["path"]).unlink(missing_ok=True)  # first, to make room for the database
            store.delete(file_id)
        return {"id": file_id, "object": "file", "deleted": True}

    return router


def download(file: Record, host: Host) -> FileResponse:
    """Returns a response with the file's content."""
    if not (path := host.folder / file.private["path"]).is_file():
        raise Refusal(410, f"The content of {file.id} is no longer on the service's disk.")
    return FileResponse(path, media_type="application/octet-stream", filename=file.shown["filename"])
