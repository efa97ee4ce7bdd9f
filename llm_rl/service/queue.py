"""The job queue. All its state is in the database, so a restarted service picks up where the last one stopped."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llm_rl.errors import TrainingError, briefly
from llm_rl.runs.folder import replace_text
from llm_rl.service.dependencies import must_take_turns
from llm_rl.service.endings import cause_of, was_lost
from llm_rl.service.events import Reporter
from llm_rl.service.host import Host
from llm_rl.service.refusals import Refusal
from llm_rl.service.results import results_of, run_of
from llm_rl.service.store import UNFINISHED, Record, Store
from llm_rl.service.supervisor import Supervisor

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "LLM_RL_API_KEY"
MAX_UNFINISHED_JOBS = 100

_TICK_SECONDS = 0.25
_MAX_RESTARTS = 5
_STOP_SECONDS = 600


class Queue:
    """Starts queued jobs on free devices, reports their progress, and records how they end.

    A job's private `devices` field is set before its process starts, and cleared only after that process has ended.
    """

    def __init__(self, host: Host, store: Store) -> None:
        self._host = host
        self._store = store
        self._closing = threading.Event()
        self._lock = threading.RLock()
        self._children: list[subprocess.Popen[bytes]] = []
        self._reporters: dict[str, Reporter] = {}
        self.dependency_lock = threading.Lock()
        """Hold it to submit, resume or delete a job, so that no job starts to depend on one that is being deleted."""
        self.fault: str | None = None
        """The error that keeps the queue from working, if there is one."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the queue in a thread. When the block ends, running jobs save and stop until the next start."""
        thread = threading.Thread(target=self._keep_ticking, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing.set()
            thread.join()

    def submit(self, job: Record, files: dict[str, str]) -> None:
        """Queues a job. `files` maps the names of files for the job's folder to their text."""
        with self._lock, self._store.transaction():
            if len(self._store.active_jobs()) >= MAX_UNFINISHED_JOBS:
                message = f"The queue is full: {MAX_UNFINISHED_JOBS} jobs are unfinished. Wait, or cancel one."
                raise Refusal(429, message, code="queue_full")
            for file_id in job.private["inputs"]:
                self._store.get("file", file_id, "training_file")  # raises if the file has just been deleted
            self._host.job_folder(job.id).mkdir(parents=True)
            for name, text in files.items():
                replace_text(self._host.job_folder(job.id) / name, text)
            self._store.add(job)
            self._store.add_event(job.id, "The job is queued.")

    def change(self, job: Record, status: str, allowed: tuple[str, ...]) -> Record:
        """Sets the job's status and returns its record. Raises Refusal unless its current status is `allowed`."""
        with self._lock:
            job = self._store.get(job.shown["object"], job.id)
            if job.shown["status"] not in allowed:
                message = f"The job's status is {job.shown['status']}, and must be {' or '.join(allowed)} for this."
                raise Refusal(409, message, code="invalid_status")
            if status == "cancelled":
                Supervisor(self._host.job_folder(job.id)).kill_all()  # even if the disk is too full to record it
            job.shown["error"], job.private["restarts"] = None, 0
            self._set(job, status, f"The job is {status}.")
            if job.private["devices"] is not None:
                self._follow(job)
            return job

    def _keep_ticking(self) -> None:
        deadline = float("inf")
        while time.monotonic() < deadline:
            if self._closing.is_set():
                deadline = min(deadline, time.monotonic() + _STOP_SECONDS)
            try:
                with self._lock:
                    if not self._tick() and self._closing.is_set():
                        return
                self.fault = None
            except Exception as error:  # such as a full disk, which may be temporary
                if self.fault != (fault := briefly(error)):
                    log.exception("The queue cannot go on.")
                self.fault = fault
                if self._closing.is_set():
                    return
            time.sleep(_TICK_SECONDS)

    def _tick(self) -> bool:
        """Checks the started jobs and starts waiting ones. Returns whether any job has a process."""
        self._children = [child for child in self._children if child.poll() is None]
        jobs = self._store.active_jobs()
        for job in jobs:
            if job.private["devices"] is not None:
                self._follow(job)
        taken = [devices for job in jobs if (devices := job.private["devices"]) is not None]
        free = [each for each in self._host.device_sets if not any(_overlap(each, other) for other in taken)]
        waiting = [job for job in jobs if job.shown["status"] == "queued" and job.private["devices"] is None]
        for job in [] if self._closing.is_set() else waiting:
            started = (other for other in jobs if other.private["devices"] is not None)
            if free and not any(must_take_turns(job, other) for other in started):
                self._start(job, free.pop(0))
        return any(job.private["devices"] is not None for job in jobs)

    def _start(self, job: Record, devices: str) -> None:
        folder = self._host.job_folder(job.id)
        supervisor = Supervisor(folder)
        supervisor.clear_last_attempt()
        shutil.rmtree(folder / "model", ignore_errors=True)  # left by an interrupted export
        job.private["devices"] = devices
        self._set(job, "running", "The job is running.")
        environment = {key: value for key, value in os.environ.items() if key != TOKEN_VARIABLE}
        environment |= self._host.environment(devices)
        # torchrun would give a paused job 30 seconds to save.
        environment.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_STOP_SECONDS))
        self._children.append(supervisor.start(self._commands(job, devices), environment))

    def _commands(self, job: Record, devices: str) -> list[list[str]]:
        """Returns the commands that the job's supervisor runs, in order."""
        module = [sys.executable, "-m"]
        commands = [[*self._host.command(devices, _free_port()), *job.private["arguments"]]]
        if job.private.get("fits_host"):
            commands.insert(0, [*module, "llm_rl.service.fitting", *self._host.launch_options(devices)])
        if job.shown["object"] == "fine_tuning.job":
            commands += [
                [*module, "llm_rl.service.endings", "run"],
                [*module, "llm_rl", "export", "run", "model"],
                [*module, "tarfile", "-c", "model.tar", "model"],
            ]
        return commands

    def _follow(self, job: Record) -> None:
        """Reports a started job's progress, and stops its processes if its status asks for that."""
        status = job.shown["status"]
        supervisor = Supervisor(self._host.job_folder(job.id))
        is_alive = supervisor.is_alive
        # If storing the events fails, the reporter is dropped, and a new one reads the logs again from their start.
        reporter = self._reporters.pop(job.id, None) or Reporter(job.id, run_of(job, self._host), self._store)
        reporter.report_progress()
        self._reporters[job.id] = reporter
        if not is_alive:
            if not supervisor.kill_all():
                self._record_end(job, supervisor)
        elif status == "cancelled":
            supervisor.kill_all()
        elif status != "running" or self._closing.is_set():
            supervisor.ask_to_stop()

    def _record_end(self, job: Record, supervisor: Supervisor) -> None:
        """Frees the devices of a job whose processes have ended, and sets its next status."""
        code = supervisor.exit_status
        folder = self._host.job_folder(job.id)
        job.private["devices"] = None
        reporter = self._reporters.pop(job.id)
        shutil.rmtree(folder / "model", ignore_errors=True)
        saved = run_of(job, self._host).checkpoint_steps()[-1:]
        if saved != job.private.get("saved"):  # it has made progress since its process was last lost
            job.private |= {"saved": saved, "restarts": 0}
        with self._store.transaction():
            if job.shown["status"] != "running":
                self._store.save(job)
            elif code == 0:
                self._succeed(job, reporter)
            elif supervisor.was_asked_to_stop:
                self._set(job, "queued", "The service has stopped. The job will go on when it is back.")
            elif not was_lost(code):
                self._fail(job, cause_of(code, supervisor.last_output()))
            elif job.private["restarts"] < _MAX_RESTARTS:
                job.private["restarts"] += 1
                self._set(job, "queued", "The job's process was lost. It will go on from what it saved.", "warn")
            else:
                self._fail(job, f"The job's process was lost {_MAX_RESTARTS + 1} times.")

    def _succeed(self, job: Record, reporter: Reporter) -> None:
        try:
            fields, files = results_of(job, self._host)
        except TrainingError as error:
            return self._fail(job, str(error))
        except (OSError, ValueError) as error:
            return self._fail(job, f"The job's results cannot be read: {briefly(error)}")
        job.shown |= fields | {"result_files": [file.id for file in files]}
        for file in files:
            self._store.add(file)
        reporter.report_end()
        self._set(job, "succeeded", "The job has succeeded.")

    def _fail(self, job: Record, cause: str) -> None:
        message = cause.replace("../../files/", "").replace(f"{self._host.folder}/", "")
        job.shown["error"] = {"code": "job_failed", "message": message, "param": None}
        self._set(job, "failed", message, "error")

    def _set(self, job: Record, status: str, message: str, level: str = "info") -> None:
        job.shown |= {"status": status, "finished_at": None if status in UNFINISHED else int(time.time())}
        with self._store.transaction():
            self._store.save(job)
            self._store.add_event(job.id, message, level)


def _overlap(first: str, second: str) -> bool:
    """Returns whether two device sets share a GPU. After a restart, a running job may be on a set that is gone."""
    return not (first and second) or not set(first.split(",")).isdisjoint(second.split(","))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
