"""A job that an earlier release started keeps running when the service is upgraded."""

import os
import sys

from llm_rl.service.supervisor import Supervisor
from tests.launching import running, wait_until

# What the first release's supervisor does, with its file names spelled out.
EARLIER_SUPERVISOR = """
import fcntl, os, pathlib, time
os.chdir(os.environ["LLM_RL_JOB"])
fcntl.flock(lock := open("keeper.lock", "a"), fcntl.LOCK_EX)
pathlib.Path("log.txt").write_text("starting\\nstep 1")
while not os.path.exists("stop"):
    time.sleep(0.01)
pathlib.Path("exit").write_text("143")
time.sleep(600)
"""


def test_an_earlier_releases_supervisor_is_recognised_stopped_and_killed(tmp_path):
    supervisor = Supervisor(tmp_path)
    command = [sys.executable, "-c", EARLIER_SUPERVISOR]
    with running(command, tmp_path / "output", fresh=True, env=os.environ | {"LLM_RL_JOB": str(tmp_path)}) as process:
        wait_until(lambda: supervisor.last_output() == "step 1", 30, process)
        assert supervisor.is_alive
        supervisor.ask_to_stop()
        assert wait_until(lambda: supervisor.exit_status, 30, process) == 143
        assert supervisor.kill_all()
        process.wait(30)
        assert not supervisor.is_alive
