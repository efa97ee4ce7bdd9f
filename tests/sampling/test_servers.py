"""Whole runs against real vLLM servers: overlap, several servers and machines, restarts, and the guard."""

import asyncio
import json
import os
import signal
import threading
import time
import urllib.request
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import llm_rl
from llm_rl.cli.main import main
from llm_rl.config.recipe_files import load_recipe, write_recipe
from llm_rl.policy.description import describe_model
from llm_rl.sampling.servers import contract, nccl
from llm_rl.sampling.servers.launching import gpu_share, offer_for
from llm_rl.sampling.servers.nccl_weights import OutgoingWeights
from llm_rl.sampling.servers.pool import ServerPool
from llm_rl.sampling.servers.sampler import ServerSampler
from tests import tiny
from tests.launching import free_port, launcher, read_lines, running
from tests.run_folders import metrics, prompts_by_step, saved_steps
from tests.servers import Server
from tests.stop_strings import STOP_SETTING, train_and_check_stop_strings

VLLM = pytest.mark.vllm
TOKEN = "a-secret-of-some-length"
LORA = "model.lora={rank: 8}"
MANY_PROMPTS = [{"prompt": f"item {number}"} for number in range(400)]


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv(contract.TOKEN_VARIABLE, TOKEN)


@pytest.fixture(scope="module")
def servers(llama):
    """The servers are started together, because starting is most of their cost."""
    with ExitStack() as stack:
        recipes = {
            "full": tiny.recipe_for(llama),
            "spare": tiny.recipe_for(llama, STOP_SETTING),
            "lora": tiny.recipe_for(llama, LORA),
        }
        environment = {contract.TOKEN_VARIABLE: TOKEN}
        started = {name: stack.enter_context(closing(Server(r, **environment))) for name, r in recipes.items()}
        yield {name: server.ready() for name, server in started.items()}


def using(*servers):
    return ["sampling.backend=server", f"sampling.servers={','.join(server.url for server in servers)}"]


def at_step(step, action):
    """Returns the usual reward function, but it also does `action` once, while that step is graded."""
    done = []

    def digit_share(completions, trainer_state):
        if trainer_state.global_step + 1 == step and not done:
            done.append(action())
        return tiny.digit_share(completions)

    return digit_share


@VLLM
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_reward_rises_with_bounded_staleness(recipe, servers, tuning):
    settings = [*using(servers[tuning]), "run.steps=16", "run.eval_every=16", *[LORA] * (tuning == "lora")]
    result = llm_rl.train(recipe, settings)
    assert result.evaluations[-1]["reward"] > result.evaluations[0]["reward"] + 0.2
    assert 1 <= max(row["max_staleness"] for row in result.metrics) <= 2
    assert max(row["sampler_gap"] for row in result.metrics) < 1e-3  # older samples would make it 0.1 or more
    assert sum(row["trainer_wait_seconds"] + row["sampler_wait_seconds"] for row in result.metrics) > 0
    documented = (Path(__file__).parents[2] / "docs" / "runs.md").read_text()
    assert [key for key in result.metrics[0] if f"`{key.split('/')[0]}`" not in documented] == []
    assert not (result.run_dir / "sync").exists()


@VLLM
def test_stop_strings_hold_in_training_and_evaluation(recipe, servers):
    train_and_check_stop_strings(recipe, using(servers["spare"]))


@VLLM
def test_a_slow_group_is_left_to_a_later_step_and_the_others_are_graded_meanwhile(recipe, servers, monkeypatch):
    generate = ServerSampler._generate
    released = threading.Event()
    slow, graded = [], []

    async def with_one_slow_reply(self, group, preferred):
        is_probe = preferred is not None
        if is_slow := not is_probe and not slow:
            slow.append(group.request.prompt.content)
        await generate(self, group, preferred)
        while is_slow and not released.is_set():
            await asyncio.sleep(0.01)
        return group

    def reward(completions, trainer_state):
        graded.extend([trainer_state.global_step + 1] * len(completions))
        if graded.count(3) == 3 * 4:  # all of step 3 but the slow group, which may not wait for step 4
            released.set()
        return tiny.digit_share(completions)

    monkeypatch.setattr(ServerSampler, "_generate", with_one_slow_reply)
    settings = [*using(servers["full"]), "run.steps=4", "run.eval_every=0"]
    result = llm_rl.train(recipe, settings, rewards=reward, dataset=MANY_PROMPTS)
    assert [slow[0] in prompts for prompts in prompts_by_step(result)] == [False, False, True, False]
    assert [row["trained_groups"] for row in result.metrics] == [4] * 4
    assert result.metrics[2]["max_staleness"] == 2


@VLLM
@pytest.mark.parametrize("drop_flat", ["null", "digit_share"])
def test_no_prompt_in_flight_is_lost_or_repeated_by_an_interruption(recipe, servers, drop_flat):
    settings = [*using(servers["full"]), "run.eval_every=0", "data.holdout=null", f"sampling.drop_flat={drop_flat}"]
    rows, settings = MANY_PROMPTS[:32], [*settings, "run.steps=null", "data.passes=1"]
    with pytest.raises(KeyboardInterrupt):
        llm_rl.train(recipe, settings, rewards=at_step(4, lambda: os.kill(os.getpid(), signal.SIGTERM)), dataset=rows)
    assert saved_steps(recipe)[-1] == 3
    assert json.loads(Path(recipe.run.dir, "checkpoints/step-3/training/progress.json").read_text())["unfinished"]
    result = llm_rl.train(recipe, [*settings, "sampling.backend=embedded"], rewards=tiny.digit_share, dataset=rows)
    used = [prompt for prompts in prompts_by_step(result) for prompt in prompts]
    assert sorted(used[:32]) == sorted(row["prompt"] for row in rows)


@VLLM
@pytest.mark.deepspeed
def test_two_machines_train_together_against_a_server(recipe, servers, tmp_path):
    write_recipe(recipe, tmp_path / "recipe.yaml")
    command = ["llm_rl", "train", tmp_path / "recipe.yaml", *using(servers["full"]), "run.steps=16"]
    options, log = {"config": "multi-node", "port": free_port()}, tmp_path / "log"
    with ExitStack() as stack:
        machines = [
            stack.enter_context(running(launcher(*command, **options, options=["--machine_rank", rank]), log))
            for rank in (0, 1)
        ]
        assert [machine.wait(300) for machine in machines] == [0, 0], log.read_text()[-6000:]
    assert "ZeRO-3 on 2 ranks" in log.read_text()
    evaluations = read_lines(tmp_path / "run" / "eval.jsonl")
    assert evaluations[-1]["reward"] > evaluations[0]["reward"] + 0.2
    assert max(row["staleness"] for row in metrics(recipe)) >= 1
    assert max(row["sampler_gap"] for row in metrics(recipe)) < 1e-3


@VLLM
def test_every_route_needs_the_token_and_only_loopback_listens(servers):
    server, key = servers["lora"], {"authorization": f"Bearer {TOKEN}"}
    session = key | {contract.SESSION_HEADER: "a-run/1"}
    assert server.status(contract.CLAIM_ROUTE, **session) == 200
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{server.url}/openapi.json", headers=session)) as response:
            routes = {path: next(iter(methods)).upper() for path, methods in json.load(response)["paths"].items()}
        weight_routes = {"/collective_rpc", "/pause", "/v1/load_lora_adapter", "/init_weight_transfer_engine"}
        weight_routes |= {f"/{name}" for name in ("start_weight_update", "update_weights", "finish_weight_update")}
        assert routes.keys() >= weight_routes | {"/shutdown_weight_transfer_engine"}
        for route, method in [*routes.items(), (contract.CLAIM_ROUTE, "POST"), ("/health", "OPTIONS")]:
            assert server.status(route, method, **{contract.SESSION_HEADER: "a-run/1"}) == 401
            assert server.status(route, method, **session | {"authorization": "Bearer guess"}) == 401
        assert {server.status(route, **key) for route in weight_routes} == {contract.NOT_CLAIMED}
        assert server.status("/pause", **session, origin="http://localhost") == 403
        assert server.status(contract.CLAIM_ROUTE, **key, **{contract.SESSION_HEADER: "b-run/1"}) == 423
    finally:
        server.status(contract.RELEASE_ROUTE, **session)
    processes = [server.process, *server.process.children(recursive=True)]
    listening = [c for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1", "::1"}


@VLLM
@pytest.mark.parametrize(
    ("settings", "token", "message"),
    [
        ([], "wrong", contract.TOKEN_VARIABLE),
        ([LORA], TOKEN, r"its model.lora.rank is None, and the run's is 8"),
        ([STOP_SETTING], TOKEN, "it was started without sampling.stop"),
        (["model.dtype=bfloat16"], TOKEN, "its model.dtype is float32"),
    ],
)
def test_an_unsuitable_server_is_refused(recipe, servers, monkeypatch, settings, token, message):
    monkeypatch.setenv(contract.TOKEN_VARIABLE, token)
    with pytest.raises(llm_rl.InputError, match=message):
        llm_rl.train(recipe, [*using(servers["full"]), *settings])


@VLLM
def test_one_hard_step_does_not_make_later_ones_sample_too_much(recipe, servers):
    def flat_at_first(completions, trainer_state):
        return [index % 2 * min(trainer_state.global_step, 1) for index in range(len(completions))]

    settings = [*using(servers["full"]), "sampling.drop_flat=flat_at_first", "sampling.max_staleness=1", "run.steps=8"]
    result = llm_rl.train(recipe, [*settings, "run.eval_every=0"], rewards=flat_at_first, dataset=MANY_PROMPTS)
    assert [row["sampled_groups"] for row in result.metrics[4:]] == [4] * 4


@VLLM
def test_a_frozen_server_ends_the_run_in_time_with_its_step_saved(recipe, servers):
    server, frozen_at = servers["spare"], []
    engine = server.process.children(recursive=True)
    reward = at_step(4, lambda: frozen_at.append(time.monotonic()) or [process.suspend() for process in engine])
    try:
        with pytest.raises(llm_rl.TrainingError, match=f"No answer within 3 s.*{server.port}"):
            llm_rl.train(recipe, [*using(server), "run.patience_seconds=3", "run.eval_every=0"], rewards=reward)
    finally:
        for process in engine:
            process.resume()
    assert time.monotonic() - frozen_at[0] < 3 * 3 + 5
    assert saved_steps(recipe)[-1] == metrics(recipe)[-1]["step"] >= 3


@VLLM
def test_a_run_goes_on_without_one_of_its_servers(recipe, servers):
    settings = [*using(servers["full"], servers["spare"]), "run.eval_every=0"]
    result = llm_rl.train(recipe, settings, rewards=at_step(3, servers["spare"].kill))
    assert [row["scored_tokens"] > 32 for row in result.metrics[:2]] == [True, True]  # a probe from each
    assert [row["trained_groups"] for row in result.metrics] == [4] * 6
    assert max(row["sampler_gap"] for row in result.metrics) < 1e-3


@VLLM
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_a_restarted_server_gives_no_sample_until_it_has_the_weights(recipe, servers, tuning):
    """The server is back before the trainer's next request. With no staleness, the gap covers every token."""
    server = servers[tuning]
    settings = [*using(server), "sampling.max_staleness=0", "run.eval_every=0", *[LORA] * (tuning == "lora")]
    result = llm_rl.train(recipe, settings, rewards=at_step(3, lambda: [server.kill(), server.start(), server.ready()]))
    assert [row["scored_tokens"] for row in result.metrics] == [row["completion_tokens"] for row in result.metrics]
    assert max(row["sampler_gap"] for row in result.metrics) < 1e-3
    assert len(result.metrics) == 6


def test_a_server_that_never_comes_is_named(recipe):
    address, started = f"127.0.0.1:{free_port()}", time.monotonic()
    with pytest.raises(llm_rl.TrainingError, match=f"No answer within 1 s.*{address}"):
        llm_rl.train(recipe, ["sampling.backend=auto", f"sampling.servers={address}", "run.patience_seconds=1"])
    assert time.monotonic() - started < 10


def test_a_server_beyond_loopback_needs_a_token(monkeypatch, capfd):
    monkeypatch.delenv(contract.TOKEN_VARIABLE)
    assert main(["sampler", "quickstart", "--host", "0.0.0.0"]) == 2
    assert contract.TOKEN_VARIABLE in capfd.readouterr().err


def test_a_server_with_another_revision_of_the_model_is_refused(recipe):
    def offer(revision):
        model = describe_model(recipe.model.name)
        return offer_for(recipe, replace(model, revisions={model.base: revision}), torch.float32, 64)

    assert offer("a1").shortfall(offer("a1")) is None
    assert offer("a1").shortfall(offer("b2")) == "its revision of the model is a1, and the run's is b2"


@pytest.mark.parametrize("gib", [24, 40, 80])
def test_a_server_leaves_room_on_its_gpu_to_receive_weights(large, gib):
    model, recipe = describe_model(large), tiny.recipe_for(large, "sampling.transfer=nccl")
    share = gpu_share(offer_for(recipe, model, torch.bfloat16, 4096), model, gib << 30)
    embedding_gib, weights_gib = 1.02, 14.2
    assert (0.92 - share) * gib > 3 * embedding_gib
    assert share * gib > weights_gib + 3


def test_the_workers_of_all_servers_have_their_own_ranks_in_one_nccl_group(recipe):
    offer = offer_for(recipe, describe_model(recipe.model.name), torch.float32, 64)
    urls = ",".join(f"127.0.0.1:{port}" for port in (1, 2, 3, 4))  # never contacted
    with closing(ServerPool(load_recipe(recipe, [f"sampling.servers={urls}"]), offer)) as pool:
        for link, workers in zip(pool.links, (2, 0, 4, 1), strict=True):
            link.offer = replace(offer, workers=workers) if workers else None  # the second is down
        group = nccl.ServerGroup(pool, abort=lambda: None)
    assert (list(group.first_ranks.values()), group.size) == ([1, 3, 7], 8)


@VLLM
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_vllms_transfer_engine_gets_the_tensors_that_were_declared_to_it(model_folder, architecture):
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    policy = tiny.policy_for(tiny.recipe_for(model_folder(architecture)))
    outgoing = OutgoingWeights(policy.model, torch.device("cpu"), with_output_layer=False)
    source = outgoing.source()
    outgoing.pending = policy.weights()
    sent = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in source]
    declared = source.metadata() if callable(source.metadata) else source.metadata
    assert [(entry.name, entry.dtype, entry.shape) for entry in declared] == sent
    assert {name for name, *_ in sent} == load_file(f"{policy.description.base}/model.safetensors").keys()
    # A rank other than 0 reads the source as the sender does, but needs no NCCL.
    address, port = nccl.rendezvous(["http://127.0.0.1:8000"])
    info = NCCLTrainerInitInfo(master_address=address, master_port=port, world_size=3, packed=False, rank=1)
    outgoing.pending = policy.weights()
    WeightTransferTrainerFactory.trainer_init(info, client=None, source=source).send_weights()
    assert next(outgoing.pending, None) is None


@VLLM
@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three GPUs")
def test_two_servers_get_the_weights_over_nccl_and_one_may_leave(recipe, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    recipe = load_recipe(recipe, ["sampling.transfer=nccl", "sampling.max_staleness=0", "run.eval_every=0"])
    with ExitStack() as stack:
        pair = [stack.enter_context(closing(Server(recipe, CUDA_VISIBLE_DEVICES=gpu))).ready() for gpu in "12"]
        result = llm_rl.train(recipe, using(*pair), rewards=at_step(3, pair[1].kill))
    assert len(result.metrics) == 6
    assert max(row["sampler_gap"] for row in result.metrics) < 1e-2
