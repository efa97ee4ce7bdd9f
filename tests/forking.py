"""Starts Python programs by forking a process that has already imported torch and transformers.

A new `python -m llm_rl train` spends over ten seconds on imports. A fork takes a twentieth of a second:

    with forked():
        subprocess.run([sys.executable, "-m", "llm_rl", "train", "recipe.yaml"], check=True)

The result is a real child process with its own environment, folder, output and exit status. The programs that it
starts in turn, such as a launcher's ranks or a service's jobs, are forked from it.

A fork does not test imports or the interpreter's shutdown. All forks share one hash seed, and a library that reads an
environment variable on import has read it already. So leave `forked()` out where those matter.
`pytest --no-forks` starts every program afresh, and so does a machine with a GPU or without Linux.
"""

import _posixsubprocess
import atexit
import ctypes
import gc
import importlib
import importlib.util
import multiprocessing.util
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe, resource_tracker
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path
from unittest.mock import patch

# The server imports these when it gets its first request, if their library is installed.
_LATE_IMPORTS = (
    "accelerate.commands.launch",
    "torch.distributed.run",
    "uvicorn.main",
    "deepspeed",
    "vllm.entrypoints.launchers.api_server.entry",
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
)
# What a fork may fork in turn. Anything else may need an interpreter of its own, as reasoning-gym's worker does.
_FORKED_IN_TURN = re.compile(
    r"-m (llm_rl|llm_rl\.service\.\w+|tests\.[\w.]+|accelerate\.commands\.launch|vllm\.[\w.]+)$"
    r"|-c from multiprocessing\.spawn "
)
_PR_SET_CHILD_SUBREAPER = 36

_real_fork_exec, _real_execve = _posixsubprocess.fork_exec, os.execve
_first_environment = dict(os.environ)
_set_by_imports = {}
_server = None


@dataclass
class Program:
    """What `python -m NAME ARGUMENTS` or `python -c CODE ARGUMENTS` is started with."""

    words: list[str]
    environment: dict[str, str]
    folder: str
    new_session: bool = False

    @classmethod
    def of(cls, command, environment=None, folder=None, new_session=False):
        """Returns None for any other kind of command."""
        python, *words = map(os.fsdecode, command)
        while words and words[0] in ("-u", "-P", "-B"):
            del words[0]
        if python != sys.executable or words[:1] not in (["-m"], ["-c"]):
            return None
        environment = os.environ if environment is None else environment
        return cls(words, dict(environment), os.path.abspath(folder or "."), new_session)

    @property
    def is_forked_in_turn(self):
        return bool(_FORKED_IN_TURN.match(" ".join(self.words[:2])))


def start_server():
    """Forks the server from this process, which must not have run a test or captured its output yet."""
    global _server
    ours, theirs = Pipe()
    if os.fork():
        theirs.close()
        _server = ours
        return
    try:
        _close_descriptors(keep={theirs.fileno()})
        with suppress(EOFError, KeyboardInterrupt):
            _serve(theirs)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


@contextmanager
def forked():
    """In this block, `subprocess` and `psutil.Popen` start `python -m` and `python -c` through the fork server."""
    with patch.object(subprocess, "_fork_exec", _ask_server if _server else _real_fork_exec):
        yield


def _read_call(command, _paths, _close, keep, folder, variables, *rest):
    """Takes the arguments of CPython's `fork_exec`. Returns the program, its three streams, and descriptors to keep."""
    stdin, _, _, stdout, _, stderr, _, error_pipe, _, new_session, *_ = rest
    environment = None if variables is None else dict(os.fsdecode(each).split("=", 1) for each in variables)
    streams = [standard if given == -1 else given for standard, given in enumerate((stdin, stdout, stderr))]
    return Program.of(command, environment, folder, new_session), streams, set(keep) - {error_pipe}


def _ask_server(*call):
    program, streams, keep = _read_call(*call)
    if program is None or keep:
        return _real_fork_exec(*call)
    # The server orphans the fork and this process adopts it, so that `Popen` can wait for it as for any child.
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        _server.send(program)
        with socket.socket(fileno=os.dup(_server.fileno())) as channel:
            sendfds(channel, streams)
        pid, _ = _server.recv(), _server.recv()
        return pid
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _serve(connection):
    program = connection.recv()  # it ends here if no test asks for a fork
    _import_the_rest()
    while True:
        with socket.socket(fileno=os.dup(connection.fileno())) as channel:
            streams = recvfds(channel, 3)
        if not (middle := os.fork()):
            middle = os.getpid()
            if pid := os.fork():
                connection.send(pid)
                os._exit(0)
            while os.getppid() == middle:  # ranks take a change of parent for their launcher's death
                os.sched_yield()
            _become(program, streams)
        os.waitpid(middle, 0)
        connection.send("adopted")
        for stream in streams:
            os.close(stream)
        program = connection.recv()


def _import_the_rest():
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")  # vLLM reads it once, on import
    gc.disable()
    for name in _LATE_IMPORTS:
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _set_by_imports.update(os.environ.items() - _first_environment.items())


def _fork_here(*call):
    program, streams, keep = _read_call(*call)
    if program is None or not program.is_forked_in_turn:
        return _real_fork_exec(*call)
    sys.stdout.flush()
    sys.stderr.flush()
    copies = {descriptor: os.dup(descriptor) for descriptor in keep}  # a fork closes the resource tracker's
    pid = os.fork()
    for descriptor, copy in copies.items():
        if not pid:
            os.dup2(copy, descriptor)
        os.close(copy)
    if pid:
        return pid
    # The parent's exit handlers and child processes are not the fork's to deal with.
    atexit._clear()
    multiprocessing.process._children.clear()
    atexit.register(multiprocessing.util._exit_function)
    _become(program, streams, keep)


def _execve_here(path, command, environment):
    program = Program.of(command, environment)
    if program is None or not program.is_forked_in_turn:
        _real_execve(path, command, environment)
    _become(program, [0, 1, 2])


def _become(program, streams, keep=()):
    """Does for this process what exec would, runs the program, and exits."""
    status = 1
    try:
        gc.freeze()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        if program.new_session:
            os.setsid()
        os.chdir(program.folder)
        _set_environment(_set_by_imports | program.environment)
        for standard, stream in enumerate(streams):
            os.dup2(stream, standard)
        _close_descriptors(keep)
        resource_tracker._resource_tracker._fd = resource_tracker._resource_tracker._pid = None
        sys.stdout.reconfigure(line_buffering=True)
        threading.current_thread()._daemonic = False  # a daemon thread may have forked
        subprocess._fork_exec = _posixsubprocess.fork_exec = _fork_here
        os.execve = _execve_here
        status = _run(program)
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _run(program):
    """Returns the program's exit status."""
    option, target, *arguments = program.words
    sys.argv = [option, *arguments]
    sys.path[:0] = [program.folder, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    importlib.invalidate_caches()
    if threads := os.environ.get("OMP_NUM_THREADS"):  # OpenMP read it long ago
        sys.modules["torch"].set_num_threads(int(threads))
    try:
        if option == "-c":
            exec(target, {"__name__": "__main__"})
        else:
            if not hasattr(sys.modules.get(target), "__path__"):
                sys.modules.pop(target, None)  # runpy warns of a module that is imported already
            runpy.run_module(target, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _set_environment(environment):
    os.environ.clear()
    ctypes.CDLL(None).clearenv()
    os.environ.update(environment)
    # Other processes read /proc/PID/environ, which shows a block of memory that only exec fills. The service finds a
    # job's processes that way. The block cannot grow, so new variables go first.
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    names = sorted(environment, key=lambda name: (name in _first_environment, len(environment[name])))
    block = b"".join(os.fsencode(f"{name}={environment[name]}\0") for name in names)
    ctypes.memmove(start, block[: end - start - 1].ljust(end - start, b"\0"), end - start)


def _close_descriptors(keep):
    """Points them at /dev/null. Inherited objects still hold their numbers, so those must not be used again."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, null, *keep}:
        os.dup2(null, descriptor, inheritable=False)
    os.close(null)
