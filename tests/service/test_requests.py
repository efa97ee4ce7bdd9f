"""What the API takes and refuses."""

import os
import sqlite3
import subprocess
import sys

import httpx
import openai
import pytest
from openai.types import FileObject

from llm_rl.config.recipe_files import load_recipe
from llm_rl.service.guard import MAX_UPLOAD_BYTES
from llm_rl.service.queue import MAX_UNFINISHED_JOBS
from tests.data.reading import from_source, pairs
from tests.data.workbooks import write_workbook
from tests.launching import running, wait_until
from tests.service.serving import GRADER, ROWS, TOKEN, method

JOBS = "/v1/fine_tuning/jobs"


@pytest.fixture
def create(service):
    """Cancels each job at once."""
    file_id = service.upload()

    def run(**fields):
        response = service.http.post(
            JOBS, json={"model": "tiny", "training_file": file_id, "method": method()} | fields
        )
        if response.is_success:
            service.jobs.cancel(response.json()["id"])
        return response

    return run


def recipe_of(service, response):
    assert response.is_success, response.text
    return load_recipe(service.job_folder(service.jobs.retrieve(response.json()["id"])) / "recipe.yaml")


def test_files(service):
    files, ids = service.client.files, [service.upload(name=f"folder/{number}.jsonl") for number in range(5)]
    assert FileObject.model_validate(files.retrieve(ids[0]).to_dict()).filename == "0.jsonl"
    assert files.content(ids[0]).content == ROWS
    assert [file.id for file in files.list(limit=2, order="asc")][-5:] == ids
    assert list(files.list(purpose="evals")) == []
    assert all(files.delete(file.id).deleted for file in files.list(limit=2))
    assert list(files.list()) == list((service.folder / "state" / "files").iterdir()) == []
    with pytest.raises(openai.NotFoundError) as refusal:
        files.content(ids[0])
    assert refusal.value.code == "not_found"


def test_jobs_are_paged_and_filtered_by_metadata(service, create):
    ids = [create(metadata={"a.b'": str(number % 2)}).json()["id"] for number in range(5)]
    plain = create().json()["id"]
    assert [job.id for job in service.jobs.list(limit=2, metadata={"a.b'": "0"})] == ids[::-2]
    assert {job.id for job in service.jobs.list(extra_query={"metadata": "null"})} & {plain, *ids} == {plain}


def test_hyperparameters_reach_the_recipe(service, create):
    given = {"batch_size": 3, "n_epochs": 2, "learning_rate_multiplier": 0.5, "compute_multiplier": 2}
    given |= {"eval_interval": 7, "eval_samples": 4, "reasoning_effort": "default"}
    fields = {
        "recipe": "quickstart",
        "validation_file": service.upload(),
        "seed": 5,
        "overrides": ["model.lora.rank=4"],
    }
    recipe = recipe_of(
        service, create(method=method(**given), rewards=[{"type": "python", "function": "digits"}], **fields)
    )
    assert (recipe.sampling.prompts_per_step, recipe.sampling.group_size, recipe.peak_lr) == (3, 16, 1e-5)
    assert (recipe.data.passes, recipe.run.steps, recipe.run.eval_every, recipe.run.seed) == (2, None, 7, 5)
    assert (recipe.evaluation.samples, recipe.evaluation.temperature, recipe.model.lora.rank) == (4, 1, 4)
    assert [reward.type for reward in recipe.rewards] == ["string_check", "python"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": "gpt2"}, "model"),
        ({"model": "../../state"}, "model"),
        ({"model": "ft:tiny::ftjob-0"}, "model"),
        ({"training_file": "../token"}, "training_file"),
        ({"recipe": "../recipes/quickstart"}, "recipe"),
        ({"suffix": "../up"}, "suffix"),
        ({"method": None}, "method"),
        ({"method": {"type": "supervised", "supervised": {}}}, "method.type"),
        ({"method": method(reasoning_effort="high")}, "method.reinforcement.hyperparameters.reasoning_effort"),
        ({"method": method(batch_size=0)}, "method.reinforcement.hyperparameters.batch_size"),
        ({"method": method(eval_interval=5)}, "validation_file"),
        ({"method": method(n_epochs=1), "hyperparameters": {"n_epochs": 2}}, "hyperparameters"),
        ({"method": method(batch_size=2), "overrides": ["sampling.prompts_per_step=3"]}, "overrides"),
        ({"integrations": [{"type": "wandb"}]}, "integrations"),
        ({"colour": "red"}, "colour"),
        ({"rewards": [{"type": "python", "function": "os:getcwd"}]}, "rewards"),
        ({"rewards": [{"type": "model", "name": "other/model"}]}, "rewards"),
        *(
            ({"method": {"type": "reinforcement", "reinforcement": {"grader": grader}}}, param)
            for grader, param in [
                ({"type": "python", "name": "own", "source": "pass"}, "method.reinforcement.grader.type"),
                (GRADER | {"input": "{{sample.output_json.a}}"}, "method.reinforcement.grader"),
            ]
        ),
        *(
            ({"method": None, "recipe": "quickstart", "overrides": [override]}, param)
            for override, param in {
                "run.dir=../other": "overrides",
                "run={dir: ../other}": "overrides",
                "model.name=../other": "overrides",
                "data.train=../../service.sqlite": "overrides",
                "data.eval=[{name: ../a.csv}]": "overrides",
                "sampling.servers=127.0.0.1:1": "overrides",
                "sampling.backend=server": "overrides",
                "run.trackers=[tensorboard]": "overrides",
                "algorithm.loss={type: python, function: 'os:getcwd'}": "overrides",
                "rewards=[{type: python, function: 'os:getcwd'}]": "rewards",
                "data.chat_template_args={chat_template: a}": "overrides",
                "model.trust_remote_code=true": "overrides",
                "rewards=[&a {type: math}, *a]": "overrides",
                "run.steps=[": "overrides",
                "run.steps=!!bool maybe": "overrides",
            }.items()
        ),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused(create, fields, param):
    response = create(**fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("fields", [{"targets": ["../other"]}, {"data": ["../token"]}, {"targets": ["--plot=a.png"]}])
def test_an_evaluation_names_only_what_is_on_offer(service, fields):
    assert (
        service.http.post("/v1/evaluations", json={"targets": ["tiny"], "data": ["arithmetic"]} | fields).status_code
        == 400
    )


def test_every_route_but_health_needs_the_token(service):
    routes = [(m, path) for path, methods in service.http.get("/openapi.json").json()["paths"].items() for m in methods]
    routes += [("get", path) for path in ("/", "/?token=wrong", "/docs", "/openapi.json", "/page/app.js")]
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": TOKEN}):
        with httpx.Client(base_url=service.url, headers=headers) as client:
            assert [path for verb, path in routes if client.request(verb, path).status_code != 401] == ["/health"]


def test_a_browsers_cookie_changes_nothing_without_the_pages_header(service):
    with httpx.Client(base_url=service.url, follow_redirects=True) as browser:
        assert str(browser.get("/", params={"token": TOKEN}).url) == f"{service.url}/"
        assert "/v1/fine_tuning/jobs" in browser.get("/docs").text
        assert browser.post(JOBS, json={}).status_code == 401
        assert browser.post(JOBS, json={}, headers={"x-llm-rl-page": "1"}).status_code == 400


@pytest.mark.parametrize(
    "path",
    [
        "/page/..%2f..%2fcli.py",
        "/v1/files/..%2ftoken/content",
        "/v1/runs/..%2f..",
        "/v1/runs/%2e%2e/recipe",
        "/page/%00",
    ],
)
def test_a_path_that_climbs_out_finds_nothing(service, path):
    assert service.http.get(path).status_code in (400, 404)


@pytest.mark.parametrize(
    ("name", "content"), [("../up.jsonl", ROWS), ("a.jsonl.gz", ROWS), ("a.py", ROWS), ("a.csv", b"")]
)
def test_a_bad_upload_is_refused(service, name, content):
    with pytest.raises(openai.BadRequestError):
        service.upload(content, name)


def test_an_uploaded_workbook_is_kept_as_one(service, tmp_path):
    book = write_workbook(tmp_path / "a.xlsx", {"a": [["question", "answer"], ["Q?", 7]]})
    file_id = service.upload(book.read_bytes(), "Week 3.XLSX")
    (stored,) = service.folder.rglob(f"{file_id}.*")
    assert pairs(from_source(stored)) == [("Q?", "7")]


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"\xff", b"[" * 100_000, b'{"model": "\\ud800"}', b'{"seed": NaN}', b""], ids=range(7)
)
def test_a_malformed_body_is_refused(service, body):
    response = service.http.post(JOBS, content=body, headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert response.json()["error"]["message"]


def test_oversized_bodies_are_refused_with_or_without_a_length(service, tmp_path):
    headers = {"content-type": "application/json"}
    for content in (b" " * (2 << 20), iter([b" " * (1 << 16)] * 32)):
        assert service.http.post(JOBS, content=content, headers=headers).status_code == 413
    with open(tmp_path / "large.jsonl", "wb") as file:
        file.truncate(MAX_UPLOAD_BYTES + 1)
    with open(tmp_path / "large.jsonl", "rb") as file, pytest.raises(openai.APIStatusError, match="512 MiB"):
        service.client.files.create(file=file, purpose="fine-tune")


def test_the_queue_has_a_limit(service):
    request = {"model": "tiny", "training_file": service.upload(), "method": method()}
    jobs = [service.jobs.pause(service.jobs.create(**request).id) for _ in range(MAX_UNFINISHED_JOBS)]
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        service.jobs.create(**request)
    for job in jobs:
        service.jobs.cancel(job.id)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(service, tmp_path):
    pytest.importorskip("schemathesis")
    service.upload()
    options = [
        "--checks=not_a_server_error",
        "--max-examples=15",
        "--seed=0",
        f"--header=Authorization: Bearer {TOKEN}",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json", *options]
    done = subprocess.run([*command, "--phases=coverage,fuzzing"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    assert "Tested: 2" in done.stdout


def test_by_default_it_is_on_loopback_with_a_kept_token_and_without_torch(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "LLM_RL_API_KEY"}
    command, log = (
        [sys.executable, "-m", "llm_rl", "serve", "--port=0", f"--dir={tmp_path / 'state'}"],
        tmp_path / "log",
    )
    with running(command, log, fresh=True, env=environment) as process:
        wait_until(lambda: "Token:" in log.read_text(), process=process)
        _, _, _, url, _, token, *_ = log.read_text().split()
        assert url.startswith("http://127.0.0.1:")
        with openai.OpenAI(base_url=url, api_key=token) as client:
            assert "HuggingFaceTB/SmolLM2-135M-Instruct" in [model.id for model in client.models.list()]
            assert client.get("/offers", cast_to=object)["rewards"] == []
        assert not any("libtorch" in region.path for region in process.memory_maps())
        assert "Another service" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert (tmp_path / "state" / "token").read_text() == token
    assert (tmp_path / "state" / "token").stat().st_mode & 0o077 == 0
    sqlite3.connect(tmp_path / "state" / "service.sqlite").execute("PRAGMA user_version = 2").connection.close()
    assert "newer llm-rl" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("overrides", "lr"), [([], 2e-5), (["model.lora.rank=4", "data.system_prompt=**Be** brief"], 2e-4)]
)
def test_a_plain_job_gets_settings_for_a_cpu(service, create, overrides, lr):
    recipe = recipe_of(service, create(overrides=overrides))
    assert (recipe.peak_lr, recipe.run.steps, recipe.sampling.max_new_tokens) == (pytest.approx(lr), 40, 128)


@pytest.mark.parametrize("name", ["reasoning-gym:codeio", "{name: reasoning-gym:gcd, options: {size: 1000000}}"])
def test_an_evaluation_cannot_name_a_refused_task_or_options(service, name):
    assert service.http.post("/v1/evaluations", json={"targets": ["tiny"], "data": [name]}).status_code == 400


def test_an_evaluation_can_name_an_offered_task(service):
    response = service.http.post("/v1/evaluations", json={"targets": ["tiny"], "data": ["reasoning-gym:gcd"]})
    assert response.status_code == 200
    service.http.post(f"/v1/evaluations/{response.json()['id']}/cancel").raise_for_status()
