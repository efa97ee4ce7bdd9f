"""A service inside the test's process, whose jobs start no process: the test writes what they would."""

import json
from contextlib import contextmanager
from unittest.mock import Mock, patch

from fastapi.testclient import TestClient

from llm_rl.config.recipe_files import load_recipe, recipe_tree
from llm_rl.evaluation.scores import Scores
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import Period
from llm_rl.service.app import make_app
from llm_rl.service.host import Host
from llm_rl.service.supervisor import Supervisor
from tests.launching import wait_until
from tests.service.serving import ROWS, TOKEN, method

JOBS, EVALUATIONS = "/v1/fine_tuning/jobs", "/v1/evaluations"
HEALTHY = {"reward": 0.4, "flat_groups": 0.3, "truncated": 0.1, "entropy": 1.0, "kl": 0.05, "reward_errors": 0}


@contextmanager
def staged(folder, **models):
    """Yields a Stage whose service has two sets of devices."""
    host = Host(folder, {"tiny": "someone/tiny", **models}, {}, ["0", "1"], None, [])
    with (
        patch.object(Host, "has_gpu", False),
        patch.object(Supervisor, "start", Mock()),
        patch.object(Supervisor, "kill_all", lambda _: False),
        patch.object(Supervisor, "is_alive", property(lambda supervisor: supervisor.exit_status is None)),
        patch("llm_rl.service.queue._TICK_SECONDS", 0.005),
        patch("llm_rl.service.queue._STOP_SECONDS", 0),
        TestClient(make_app(host, TOKEN), headers={"authorization": f"Bearer {TOKEN}"}) as http,
    ):
        yield Stage(host, http)


class Stage:
    def __init__(self, host, http):
        self.host, self.http = host, http
        self.file = http.post("/v1/files", files={"file": ("a.jsonl", ROWS)}, data={"purpose": "evals"}).json()["id"]

    def submit(self, model="tiny", **fields):
        return self.http.post(JOBS, json={"model": model, "training_file": self.file, "method": method()} | fields)

    def evaluate(self, *targets, **fields):
        return self.http.post(EVALUATIONS, json={"targets": targets, "data": [self.file]} | fields)

    def start(self, model="tiny", saved=(), **fields):
        """Returns the id of a running job, which has saved those steps."""
        job = self.submit(model, **fields).json()["id"]
        self.wait_for(job, "running")
        begin(run := self.run(job))
        for step in saved:
            run.checkpoint_path(step).mkdir(parents=True)
            (run.checkpoint_path(step) / "tokenizer_config.json").touch()
        return job

    def finished(self, model="tiny"):
        self.run(job := self.start(model, saved=[2])).mark_finished()
        assert self.end(job)["status"] == "succeeded"
        return job

    def end(self, job, status=0, output=""):
        """Writes what the job's supervisor would at its end. Returns the job once the queue has recorded that."""
        for name, text in {"model.tar": "a model", "log.txt": f"starting\n{output}", "exit": str(status)}.items():
            (self.host.job_folder(job) / name).write_text(text)
        return self.wait_for(job, "succeeded", "failed", "cancelled")

    def get(self, job):
        return self.http.get(path_of(job)).json()

    def wait_for(self, job, *statuses):
        return wait_until(lambda: (shown := self.get(job))["status"] in statuses and shown, 10)

    def events(self, job, until):
        """Waits for an event that contains the text `until`, and returns all events, oldest first."""

        def listed():
            events = self.http.get(f"{JOBS}/{job}/events", params={"limit": 1000}).json()["data"][::-1]
            return any(until in event["message"] for event in events) and events

        return wait_until(listed, 10)

    def run(self, job):
        return RunFolder(self.host.job_folder(job) / "run")


def path_of(job):
    return f"{EVALUATIONS if job.startswith('evaljob') else JOBS}/{job}"


def begin(run, *overrides, first_step=1, rewards=None):
    recipe = recipe_tree(load_recipe("quickstart", overrides))
    run.begin({}, {}, Period(first_step, 10, recipe, rewards or {"quality": {}}, {}))


def replies_with(*groups, names=("quality",)):
    """Each group lists its replies' scores: a number or a tuple by `names`, or None where the reward failed."""
    shared = {"prompt": "p", "answer": None, "completion": "c", "tokens": 1, "truncated": False, "token_ids": [5]}
    rows = []
    for number, group in enumerate(groups):
        for given in group:
            scores = dict(zip(names, given if isinstance(given, tuple) else [given] * len(names), strict=True))
            outcome = {"reward": None, "error": "it broke"} if given is None else {"reward": sum(scores.values())}
            rows.append(shared | {"group": number, "source": f"row {number}", "rewards": scores} | outcome)
    return rows


def evaluation_row(run, step, scores, held_out=True):
    """Writes one reply a problem, and returns the row for eval.jsonl."""
    run.write_rollouts(f"eval-{step}", replies := replies_with(*([score] for score in scores)))
    return {"step": step, "held_out": held_out, "reward": 0.5} | Scores.of(replies, "quality").summary()


def as_text(value):
    return json.dumps(value).lower()
