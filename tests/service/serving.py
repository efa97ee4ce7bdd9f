"""The real `llm-rl serve`, on loopback."""

import json
import os
import sys
from contextlib import nullcontext, suppress

import httpx
import openai
import psutil

from llm_rl.service.supervisor import Supervisor
from tests import tiny
from tests.forking import forked
from tests.launching import free_port, has_ended, wait_until

TOKEN = "a token for tests"
ROWS = "".join(json.dumps({"prompt": f"<b>item</b> {number}", "digit": 7}) + "\n" for number in range(40)).encode()
SMALL = ["sampling.backend=embedded", "sampling.max_new_tokens=8", "sampling.group_size=4"]
# It fits on any disk, and learns too slowly to be stopped for having nothing left to learn.
ENDLESS = ["run.steps=1000000", "run.keep_weights=best", "optimizer.lr=1e-7"]
GRADER = {
    "type": "string_check",
    "name": "has the digit",
    "input": "{{sample.output_text}}",
    "reference": "{{ item.digit }}",
    "operation": "like",
}


def method(**hyperparameters):
    return {"type": "reinforcement", "reinforcement": {"grader": GRADER, "hyperparameters": hyperparameters}}


class Service:
    def __init__(self, folder, model, *options):
        self.folder, self.port, self.process = folder, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        self.options = ["--model", f"tiny={model}", "--reward", f"digits={tiny.__file__}:digit_share", *options]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=TOKEN, max_retries=0)
        self.http = httpx.Client(base_url=self.url, headers={"authorization": f"Bearer {TOKEN}"}, timeout=60)
        self.jobs = self.client.fine_tuning.jobs

    def start(self, on_gpu=False, fresh=False):
        command = [sys.executable, "-m", "llm_rl", "serve", "--port", str(self.port), "--dir", "state", *self.options]
        environment = os.environ | {"LLM_RL_API_KEY": TOKEN, "OMP_NUM_THREADS": "1"}
        environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        with open(self.folder / "log", "a") as log, nullcontext() if fresh else forked():
            self.process = psutil.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        wait_until(self._answers, 60, self.process)
        return self

    def _answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success

    def upload(self, content=ROWS, name="rows.jsonl"):
        return self.client.files.create(file=(name, content), purpose="fine-tune").id

    def create(self, *overrides, rewards=None, **fields):
        """Returns a new job. It names a learning rate, so the service does not first fit it to the host."""
        fields = {"model": "tiny", "training_file": self.upload(), "method": method(), "seed": 0} | fields
        ours = {"overrides": [*SMALL, "optimizer.lr=1e-3", *overrides], "rewards": rewards}
        return self.jobs.create(**fields, extra_body=ours)

    def wait_for(self, job, *statuses):
        wait_until(lambda: self.jobs.retrieve(job.id).status in (*statuses, "failed"), process=self.process)
        job = self.jobs.retrieve(job.id)
        assert job.status in statuses, job.error
        return job

    def step_of(self, job):
        return max((event.data.get("step", 0) for event in self.jobs.list_events(job.id).data), default=0)

    def job_folder(self, job):
        return self.folder / "state" / "jobs" / job.id

    def processes_of(self, job):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.cwd() == str(self.job_folder(job)) and not has_ended(process))
        return found

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.kill()
            self.process.wait()
        for folder in self.folder.glob("state/jobs/*"):
            Supervisor(folder).kill_all()
        self.client.close()
        self.http.close()
