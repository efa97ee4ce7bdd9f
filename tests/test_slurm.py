"""launch/slurm.sh against stand-ins that answer as Slurm 22.05 does."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.launching import ROOT, has_ended, read_lines, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")]

# One program under several names. Files in its working directory record the calls, and tell it what to do.
STAND_IN = """
import json, os, signal, sys, time
from pathlib import Path

name, words = Path(sys.argv[0]).name, sys.argv[1:]

def record(name):
    variables = {key: os.environ.get(key) for key in ("NODE", "CUDA_VISIBLE_DEVICES", "LLM_RL_SAMPLER_KEY")}
    with open("calls", "a") as calls:
        calls.write(json.dumps({"name": name, "words": words, "pid": os.getpid(), **variables}) + "\\n")

if name == "accelerate":
    signal.signal(signal.SIGTERM, lambda *_: record("save"))
if name == "llm-rl":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as when vLLM hangs while it shuts down
    if not os.fork():  # a worker
        time.sleep(60)
        sys.exit()
record(name)

if name == "srun":
    while Path("busy").exists():
        time.sleep(0.01)
    first = next(index for index, word in enumerate(words) if not word.startswith("--"))
    os.environ["NODE"] = dict(word.partition("=")[::2] for word in words[:first])["--nodelist"]
    if not (task := os.fork()):
        os.setpgid(0, 0)
        os.execvp(words[first], words[first:])
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(task, signal.SIGKILL))
    code = os.waitstatus_to_exitcode(os.waitpid(task, 0)[1])
    sys.exit(code if code >= 0 else 128 - code)
elif name == "scontrol" and words[:2] == ["show", "hostnames"]:
    print(*words[2].split(","), sep="\\n")
elif name == "squeue":
    print(f"{json.loads(Path('job').read_text())[words[-1].removeprefix('--Format=')]:20}")
elif name == "accelerate":
    ending = Path(f"exit-{words[words.index('--machine_rank') + 1]}")
    while not (ending.exists() and ending.read_text()):
        time.sleep(0.01)
    sys.exit(int(ending.read_text()))
elif name == "llm-rl":
    time.sleep(60)
"""
SHORT_SLEEP = '#!/bin/sh\n[ "$1" = infinity ] && exec /bin/sleep 60\nexec /bin/sleep 0.02\n'


class RunPlan:
    def __init__(self, folder):
        self.folder, self.fields = folder, {"State": "RUNNING", "PreemptTime": "N/A", "TimeLimit": "1-00:00:00"}
        self.set()
        (programs := folder / "bin").mkdir()
        stand_ins = dict.fromkeys(("srun", "scontrol", "squeue", "accelerate", "llm-rl"), STAND_IN)
        for name, text in stand_ins.items():
            (programs / name).write_text(f"#!{sys.executable} -IS{text}")
        (programs / "sleep").write_text(SHORT_SLEEP)
        for program in programs.iterdir():
            program.chmod(0o755)
        (programs / "python").symlink_to(sys.executable)

    def start(self, nodes="a,b", arguments=("recipe",), **variables):
        slurm = {"JOB_ID": "501", "JOB_NODELIST": nodes, "CPUS_ON_NODE": "4", "GPUS_PER_NODE": "1", "GPUS_ON_NODE": "8"}
        environment = {f"SLURM_{key}": value for key, value in slurm.items()} | variables
        environment["PATH"] = f"{self.folder / 'bin'}:{os.defpath}"
        command, log = [ROOT / "launch" / "slurm.sh", *arguments], self.folder / "log"
        with log.open("w") as output:
            self.script = subprocess.Popen(
                ["bash", *command], cwd=self.folder, env=environment, stderr=output, start_new_session=True
            )

    def set(self, **fields):
        (self.folder / "job").write_text(json.dumps(self.fields | fields))

    def calls(self, name=None):
        return [call for call in read_lines(self.folder / "calls") if name in (None, call["name"])]

    def wait_for(self, name, count=1):
        wait_until(lambda: len(self.calls(name)) >= count, seconds=20, process=self.script)
        return self.calls(name)

    def end_trainers(self, *codes):
        for rank, code in enumerate(codes):
            (self.folder / f"exit-{rank}").write_text("" if code is None else str(code))

    def outcome(self):
        """The exit status, and whether the script requeued the job."""
        return self.script.wait(20), ["requeue", "501"] in [call["words"] for call in self.calls("scontrol")]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.script.pid and not has_ended(process):
                    found.append(process)
        return found


@pytest.fixture
def job(tmp_path):
    yield (job := RunPlan(tmp_path))
    while processes := job.processes():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    job.script.wait()


def test_the_last_nodes_serve_and_the_others_train(job):
    arguments = ["my recipe.yaml", "model.lora={rank: 16}"]
    job.start("a,b,c,d", arguments, SLURM_GPUS_PER_NODE="h100:4", SAMPLER_NODES="2", GPUS_PER_SERVER="2")
    servers, trainers = job.wait_for("llm-rl", 4), job.wait_for("accelerate", 2)
    serve = ["sampler", *arguments, "sampling.tensor_parallel=2", "--host", "0.0.0.0", "--port"]
    assert sorted((call["NODE"], call["CUDA_VISIBLE_DEVICES"], call["words"]) for call in servers) == [
        (node, gpus, [*serve, port]) for node in "cd" for gpus, port in [("0,1", "20021"), ("2,3", "20023")]
    ]
    assert {call["NODE"]: call["words"] for call in trainers} == {
        node: [
            *("launch", "--config_file", "launch/multi-node.yaml", "--num_machines", "2", "--num_processes", "8"),
            *("--machine_rank", rank, "--main_process_ip", "a", "--main_process_port", "20020"),
            *("-m", "llm_rl", "train", *arguments),
            *("sampling.backend=server", "sampling.servers=c:20021 c:20023 d:20021 d:20023"),
        ]
        for node, rank in [("a", "0"), ("b", "1")]
    }
    (token,) = {call["LLM_RL_SAMPLER_KEY"] for call in servers + trainers}
    assert len(token) == 64
    assert token not in str([call["words"] for call in job.calls()]) + job.log
    job.end_trainers(0, 0)
    assert job.outcome() == (0, False)
    wait_until(lambda: not job.processes(), seconds=20)


def test_without_sampler_nodes_the_recipe_chooses_the_backend(job):
    job.start("a", SAMPLER_NODES="0")
    job.end_trainers(0)
    assert job.outcome() == (0, False)
    assert [call["words"][-2:] for call in job.calls("accelerate")] == [["train", "recipe"]]
    assert len(job.calls("srun")) == 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"arguments": ()}, "Name a recipe"),
        ({"SAMPLER_NODES": "2"}, "leaves none of the 2 nodes"),
        ({"SLURM_GPUS_PER_NODE": "", "SLURM_GPUS_ON_NODE": ""}, "no GPUs"),
        ({"GPUS_PER_SERVER": "2"}, "from 1 to 1"),
        ({"GPUS_PER_SERVER": "0"}, "from 1 to 1"),
    ],
)
def test_a_job_that_cannot_work_starts_nothing(job, settings, named):
    job.start(**settings)
    assert (job.outcome(), named in job.log, job.calls("srun")) == ((2, False), True, [])


@pytest.mark.parametrize(
    ("code", "state", "requeued"),
    [(1, "RUNNING", True), (0, "RUNNING", False), (1, "COMPLETING", False)],
    ids=["saved", "finished meanwhile", "cancelled meanwhile"],
)
def test_the_warning_signals_each_launcher_once_and_requeues_after_the_save(job, code, state, requeued):
    job.start("a,b,c")
    job.wait_for("accelerate", 2)
    job.script.send_signal(signal.SIGUSR1)
    job.wait_for("save", 2)
    job.script.send_signal(signal.SIGUSR1)
    job.set(State=state)
    job.end_trainers(None, code)
    with pytest.raises(subprocess.TimeoutExpired):
        job.script.wait(0.2)
    assert len(job.calls("scontrol")) == 1
    job.end_trainers(code)
    assert job.outcome() == (code, requeued)
    assert sorted(call["NODE"] for call in job.calls("save")) == ["a", "b"]


def test_a_warning_reaches_a_step_that_starts_after_it(job):
    (job.folder / "busy").touch()
    job.start()
    job.wait_for("srun", 2)
    job.script.send_signal(signal.SIGUSR1)
    job.wait_for("squeue")
    (job.folder / "busy").unlink()
    wait_until(lambda: job.script.poll() is not None or job.calls("save"), seconds=20)
    job.end_trainers(128 + signal.SIGTERM)  # if it got far enough to handle the signal
    assert job.outcome() == (128 + signal.SIGTERM, True)


def test_a_time_limit_shorter_than_the_warning_does_not_requeue_for_ever(job):
    job.set(TimeLimit="10:00")
    job.start()
    job.wait_for("accelerate")
    job.script.send_signal(signal.SIGUSR1)
    wait_until(lambda: "Ignoring a warning" in job.log, seconds=20)
    job.end_trainers(1)
    assert (job.outcome(), job.calls("save")) == ((1, False), [])


@pytest.mark.parametrize(
    ("fields", "requeued"),
    [
        ({"PreemptTime": "2027-01-02T12:00:00"}, True),
        ({"PreemptTime": "2027-01-02T12:00:00", "State": "COMPLETING"}, False),
        ({"State": "COMPLETING"}, False),
    ],
    ids=["preempted with GraceTime", "preempted and requeued by Slurm", "cancelled"],
)
def test_when_slurm_signals_the_trainer_the_script_waits_for_the_save(job, fields, requeued):
    job.start()
    (trainer,) = job.wait_for("accelerate")
    job.set(**fields)
    os.kill(trainer["pid"], signal.SIGTERM)
    if "State" in fields:  # GraceTime begins with a signal to the steps alone
        job.script.terminate()
    job.wait_for("save")
    job.end_trainers(1)
    assert (job.outcome(), len(job.calls("save"))) == ((1, requeued), 1)


def test_a_failed_trainer_stops_the_others_and_fails_the_job(job):
    job.start("a,b,c")
    job.wait_for("accelerate", 2)
    job.end_trainers(None, 3)
    job.wait_for("save")
    job.script.send_signal(signal.SIGUSR1)  # too late to excuse the failure
    job.wait_for("squeue")
    job.end_trainers(1)
    assert job.outcome() == (3, False)


def test_a_killed_server_loses_its_workers_and_is_started_up_to_five_times(job):
    job.start()
    for life in range(1, 6):
        server = psutil.Process(job.wait_for("llm-rl", life)[-1]["pid"])
        supervisor, (worker,) = server.parent(), server.children()
        server.kill()
        wait_until(lambda worker=worker: has_ended(worker), seconds=20)
    wait_until(lambda: has_ended(supervisor), seconds=20)
    assert len(job.calls("llm-rl")) == 5
    job.end_trainers(0)
    assert job.outcome() == (0, False)


def test_a_server_does_not_outlive_the_signal_to_its_step(job):
    job.start()
    server = psutil.Process(job.wait_for("llm-rl")[0]["pid"])
    members = [server.parent(), server, *server.children()]
    os.killpg(os.getpgid(server.pid), signal.SIGTERM)
    wait_until(lambda: all(map(has_ended, members)), seconds=20)
    assert len(job.calls("llm-rl")) == 1
