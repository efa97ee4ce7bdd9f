"""What every sampler must do, checked on the embedded one, on the real vLLM in this process, and on a real server."""

import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import torch
from transformers import GenerationConfig

from llm_rl import InputError, TrainingError
from llm_rl.config.recipe_files import load_recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.policy.description import describe_model
from llm_rl.policy.scorers import FAST_ARCHITECTURES
from llm_rl.records import Episode, Group, Prompt, Rollout, rollouts_of
from llm_rl.sampling.backends import choose_backend, start_sampler
from llm_rl.sampling.embedded.decoders import run_prompts
from llm_rl.sampling.embedded.prepacked import can_prepack, prepacked
from llm_rl.sampling.protocol import Request, derive_seed
from llm_rl.sampling.vllm import startup as vllm_engine
from tests import tiny
from tests.sampling.gaps import token_gaps
from tests.servers import Server

VLLM = pytest.mark.vllm
BACKENDS = [
    pytest.param(("embedded", "cpu"), id="embedded"),
    pytest.param(("embedded", "cuda"), id="embedded-cuda", marks=pytest.mark.cuda),
    pytest.param(("vllm", "cpu"), id="vllm", marks=VLLM),
    pytest.param(("server", "cpu"), id="server", marks=VLLM),
    pytest.param(("vllm", "cuda"), id="vllm-cuda", marks=[VLLM, pytest.mark.cuda]),  # sleep is real only here
]
PROMPTS = [[0, 7, 8, 9, 10, 11, 12], [0], [0, *range(4, 44)], [0, 20, 21, 22, 23, 24, 25]]
# Switches off what the tiny configs have and vLLM does not implement.
NOT_IN_VLLM = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "qwen2": {"use_sliding_window": False, "layer_types": None},
}
LONG_PROMPT = [4 + index % 40 for index in range(600)]


class Rig:
    """A policy, and a sampler that has its weights. The back end "vllm-adapter" sends LoRA unmerged, as on a GPU."""

    def __init__(self, backend, device, folder, *overrides):
        ranks = Ranks(torch.device(device))
        recipe = tiny.recipe_for(folder, "sampling.prompts_per_step=16", *overrides)
        if backend.startswith("vllm") and device == "cuda" and recipe.model.lora:
            recipe = load_recipe(recipe, ["model.dtype=bfloat16"])
        self.noise = 1e-3 if recipe.model.dtype == "float32" else 0.05
        self.policy = tiny.policy_for(recipe, ranks)
        self.version = -1
        with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
            if backend == "vllm-adapter":
                backend = "vllm"
                patch.setattr("llm_rl.sampling.vllm.sampler.merges_adapter", lambda *_: False)
            if backend == "server":
                server = stack.enter_context(closing(Server(recipe))).ready()
                shared = stack.enter_context(tempfile.TemporaryDirectory())
                recipe = load_recipe(recipe, [f"sampling.servers={server.url}", f"run.dir={shared}"])
            self.sampler = stack.enter_context(closing(start_sampler(backend, self.policy, recipe, ranks, 700)))
            self.sync()
            self.close = stack.pop_all().close

    def sync(self):
        self.version += 1
        self.sampler.load_weights(self.policy.weights(self.sampler.takes_merged), self.version)

    def sample(self, *arguments, **options):
        return self.sampler.sample(requests_for(*arguments, **options))

    def gap(self, groups, temperature=1.0):
        scorer = self.policy.scorer
        return token_gaps(groups, lambda rollouts: scorer(scorer.prepare(rollouts), temperature)).mean().item()

    def suspend_part_way(self, request):
        """Returns the request as it was suspended, once a shorter one that was submitted after it has finished."""
        ticket = self.sampler.submit(request)
        self.sampler.sample([replace(request, count=1, max_new_tokens=6, stop=(), seed=request.seed + 1000)])
        suspended = self.sampler.suspend()
        assert suspended.keys() == {ticket}
        return suspended[ticket]


def requests_for(prompts=PROMPTS, count=6, tokens=16, temperature=1.0, seed=0, **options):
    return [
        Request(Prompt("", prompt), count, tokens, temperature, derive_seed(seed, index), **options)
        for index, prompt in enumerate(prompts)
    ]


def tokens_of(groups):
    return [tuple(episode.token_ids) for episode in episodes_of(groups)]


def episodes_of(groups):
    return [episode for group in groups for episode in group.episodes]


class SharedTests:
    """These run both with full tuning and with LoRA."""

    def test_after_a_large_update_it_is_the_new_policy_and_not_the_old(self, rig):
        stale = rig.sample()
        tiny.shake(rig.policy, seed=rig.version)
        rig.sync()
        fresh = rig.sample()
        assert rig.gap(fresh) < rig.noise
        assert rig.gap(stale) > 0.1
        assert {group.weight_version for group in fresh} == {rig.version}

    @pytest.mark.parametrize("stop", [(), ("never",)], ids=["plain", "searching"])
    def test_a_suspended_group_goes_on_under_new_weights_and_keeps_its_tokens(self, rig, stop):
        (request,) = requests_for(PROMPTS[:1], count=32, tokens=600, temperature=1.5, stop=stop)
        suspended = rig.suspend_part_way(request)
        assert any(part.token_ids and not part.stop_reason for part in suspended.started)
        parts = [Episode(part.token_ids, part.logprobs, "length") for part in suspended.started if part.token_ids]
        assert rig.gap([Group(request.prompt, parts, 0)], 1.5) < rig.noise

        tiny.shake(rig.policy, 0.01, seed=rig.version)
        rig.sync()
        (group,) = rig.sampler.sample([suspended])
        assert group.weight_version == rig.version - 1
        continuations = []
        for part, episode in zip(suspended.started, group.episodes, strict=True):
            drawn = len(part.token_ids)
            assert (episode.token_ids[:drawn], episode.logprobs[:drawn]) == (part.token_ids, part.logprobs)
            assert (len(episode.token_ids) == drawn) == bool(part.stop_reason)
            if rest := episode.token_ids[drawn:]:
                context = Prompt("", request.prompt.token_ids + part.token_ids)
                continuations.append(Group(context, [Episode(rest, episode.logprobs[drawn:], "length")], 0))
        assert rig.gap(continuations, 1.5) < rig.noise

    def test_stop_strings_cut_each_episode_and_change_no_token(self, rig):
        stop = ("7", "ab", "<s>", "1+")
        decode = rig.policy.description.tokenizer.decode
        whole = episodes_of(rig.sample(count=16, tokens=24, temperature=2.0))
        groups = rig.sample(count=16, tokens=24, temperature=2.0, stop=stop)
        for episode, uncut in zip(episodes_of(groups), whole, strict=True):
            prefixes = (uncut.token_ids[:length] for length in range(1, len(uncut.token_ids) + 1))
            cut = next((ids for ids in prefixes if any(string in decode(ids) for string in stop)), None)
            expected = (cut, "stop_string") if cut else (uncut.token_ids, uncut.stop_reason)
            assert (episode.token_ids, episode.stop_reason) == expected
        assert "stop_string" in {episode.stop_reason for episode in episodes_of(groups)}
        assert rig.gap(groups, 2.0) < rig.noise
        rig.sync()  # this fails if vLLM is still working on a stopped episode

    def test_no_prefix_cache_outlives_a_sync(self, rig):
        rig.sample([LONG_PROMPT])
        tiny.shake(rig.policy, seed=rig.version)
        rig.sync()
        assert rig.gap(rig.sample([LONG_PROMPT])) < rig.noise


class TestFullTuning(SharedTests):
    @pytest.fixture(scope="class", params=BACKENDS)
    @classmethod
    def rig(cls, request, model_folder):
        # A server searches for stop strings only if its recipe has some. That of the LoRA tests leaves it to us.
        with closing(Rig(*request.param, model_folder("llama", initializer_range=0.05), "sampling.stop=[x]")) as rig:
            yield rig

    @pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
    def test_the_gap_is_as_small_at_any_temperature(self, rig, temperature):
        groups = rig.sample(temperature=temperature)
        assert rig.gap(groups, temperature) < rig.noise
        assert rig.gap(groups, temperature + 0.3) > 0.02

    def test_tokens_come_from_the_whole_distribution_whatever_the_generation_config(self, rig):
        assert GenerationConfig.from_pretrained(rig.policy.description.base).top_k == 1
        counts = Counter(tokens_of(rig.sample(PROMPTS[:1] * 20, count=100, tokens=1, temperature=2.0)))
        every_token = [Rollout(tuple(PROMPTS[0]), Episode([t], [], "length"), []) for t in range(tiny.VOCABULARY)]
        expected = 2000 * rig.policy.scorer(rig.policy.scorer.prepare(every_token), 2.0).exp()
        chi_square = sum((counts[token,] - mean) ** 2 / mean for token, mean in enumerate(expected.tolist()))
        assert chi_square < 115  # 63 degrees of freedom: exceeded by chance once in 10,000

    def test_samples_differ_within_groups_and_over_seeds_and_one_seed_repeats_them(self, rig):
        first, again, other = (tokens_of(rig.sample(PROMPTS[:1] * 3, temperature=2.0, seed=s)) for s in (1, 1, 2))
        assert first == again
        long_enough = [tokens for tokens in first + other if len(tokens) > 4]
        assert len(set(long_enough)) == len(long_enough) > 20

    def test_every_declared_stop_token_ends_a_completion(self, rig):
        completions = [c for group in rig.sample(count=32, temperature=2.0) for c in group.episodes]
        stops = {tiny.EOS, tiny.END_OF_TURN}
        assert {c.token_ids[-1] for c in completions if not c.truncated} == stops
        assert {len(c.token_ids) for c in completions if c.truncated} == {16}
        assert not any(stops & set(c.token_ids if c.truncated else c.token_ids[:-1]) for c in completions)

    def test_ids_beyond_the_tokenizer_come_back_unchanged(self, rig):
        groups = rig.sample(temperature=2.0)
        assert max(map(max, tokens_of(groups))) >= len(rig.policy.description.tokenizer)
        assert rig.gap(groups, 2.0) < rig.noise

    def test_more_prompt_tokens_than_one_pass_takes(self, rig):
        prompts = [[first, *LONG_PROMPT] for first in range(4, 24)]
        assert rig.gap(rig.sample(prompts, count=2, tokens=4)) < rig.noise

    def test_temperature_zero_is_greedy(self, rig):
        first, second = (rig.sample(count=2, temperature=0, seed=seed) for seed in (1, 2))
        assert tokens_of(first) == tokens_of(second)
        assert tokens_of(first)[::2] == tokens_of(first)[1::2]
        scorer = rig.policy.scorer
        # At so low a temperature, the trainer gives any token but the likeliest almost no probability.
        assert scorer(scorer.prepare(rollouts_of(first)), 1e-4).min() > -1

    def test_groups_are_taken_as_they_finish_and_only_those_asked_for(self, rig):
        (request,) = requests_for(PROMPTS[:1], count=32, tokens=600)
        slow = rig.sampler.submit(request)
        quick, other = (rig.sampler.submit(replace(request, count=1, max_new_tokens=tokens)) for tokens in (2, 1))
        assert rig.sampler.take_finished([slow, quick]).keys() == {quick}
        assert rig.sampler.take_finished([slow, other], at_least=2).keys() == {slow, other}
        assert rig.sampler.suspend() == {}

    def test_an_unknown_tensor_is_an_error(self, rig):
        with pytest.raises(TrainingError, match="no_such"):
            rig.sampler.load_weights([*rig.policy.weights(), ("model.no_such.weight", torch.zeros(3))], 0)
        rig.sync()


class TestLora(SharedTests):
    @pytest.fixture(scope="class", params=[*BACKENDS, pytest.param(("vllm-adapter", "cpu"), id="adapter", marks=VLLM)])
    @classmethod
    def rig(cls, request, model_folder):
        with closing(Rig(*request.param, model_folder("llama"), "model.lora={rank: 4}")) as rig:
            yield rig

    def test_only_the_adapter_is_sent(self, rig):
        assert all(".lora_" in name for name, _ in rig.policy.weights())


@pytest.mark.parametrize("backend", [backend for backend in BACKENDS if backend.id != "server"])
def test_base_weights_are_bit_identical_after_100_lora_syncs(llama, backend):
    with closing(Rig(*backend, llama, "model.lora={rank: 4}", "model.dtype=bfloat16")) as rig:
        base = {name: p.clone() for name, p in rig.policy.model.named_parameters() if not p.requires_grad}
        for seed in range(100):
            tiny.shake(rig.policy, 0.01, seed)
            rig.sync()
        assert all(torch.equal(rig.policy.model.get_parameter(name), value) for name, value in base.items())
        assert rig.gap(rig.sample()) < 0.1


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.slow
def test_the_embedded_sampler_agrees_with_the_trainer_on_every_architecture(model_folder, architecture):
    rig = Rig("embedded", "cpu", model_folder(architecture))
    groups = rig.sample(count=12, temperature=2.0)
    assert len(set(map(len, tokens_of(groups)))) > 3  # rows were dropped along the way
    assert rig.gap(groups, 2.0) < 1e-5


def test_the_embedded_sampler_prefills_once_drops_finished_rows_and_ignores_its_memory_share(llama):
    rig = Rig("embedded", "cpu", llama)
    computed = []
    rig.policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    tokens = tokens_of(rig.sample(temperature=2.0))
    assert computed[0] == sum(map(len, PROMPTS))
    assert sum(computed[1:]) == sum(len(completion) - 1 for completion in tokens)
    assert tokens_of(Rig("embedded", "cpu", llama, "sampling.memory_share=1e-9").sample(temperature=2.0)) == tokens


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_the_embedded_sampler_continues_a_suspended_group_as_if_it_had_not_stopped(model_folder, architecture):
    rig = Rig("embedded", "cpu", model_folder(architecture))
    (request,) = requests_for(PROMPTS[:1], count=8, temperature=2.0)
    suspended = rig.suspend_part_way(request)
    assert any(part.token_ids and not part.stop_reason for part in suspended.started)
    assert tokens_of(rig.sampler.sample([suspended])) == tokens_of(rig.sampler.sample([request]))


def test_the_embedded_sampler_leaves_the_model_trainable_when_it_suspends(llama):
    rig = Rig("embedded", "cpu", llama, "model.dtype=bfloat16")
    rig.suspend_part_way(*requests_for(PROMPTS[:1], count=8))
    assert torch.is_grad_enabled()
    assert "forward" not in vars(rig.policy.model.lm_head)  # a prepacked layer has no gradient


@VLLM
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("architecture", sorted(FAST_ARCHITECTURES))
def test_auto_picks_a_sampler_that_takes_the_weights_of_every_fast_architecture(model_folder, architecture, device):
    folder = model_folder(architecture, **NOT_IN_VLLM.get(architecture, {}))
    model, recipe = describe_model(folder), tiny.recipe_for(folder, "sampling.backend=auto")
    backend = choose_backend(recipe, model, Ranks(torch.device(device)))
    assert backend == ("embedded" if model.has_experts and device == "cpu" else "vllm")
    with closing(Rig(backend, device, folder)) as rig:
        tiny.shake(rig.policy)
        rig.sync()
        assert rig.gap(rig.sample()) < rig.noise


@VLLM
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("lora", ["null", "{rank: 4, targets: [q_proj, down_proj]}"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_vllm_through_its_transformers_backend(model_folder, monkeypatch, architecture, lora, device):
    """Newer releases of vLLM take this route for these models by themselves."""
    arguments = vllm_engine._arguments
    monkeypatch.setattr(vllm_engine, "_arguments", lambda *given: arguments(*given) | {"model_impl": "transformers"})
    folder = model_folder(architecture, **NOT_IN_VLLM.get(architecture, {}))
    with closing(Rig("vllm-adapter", device, folder, f"model.lora={lora}")) as rig:
        tiny.shake(rig.policy)
        rig.sync()
        groups = rig.sample()
        assert rig.gap(groups) < rig.noise
    assert Rig("embedded", "cpu", folder).gap(groups) > 0.1  # the class still builds and runs


@VLLM
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("backend", "lora"), [("vllm", "null"), ("vllm", "{rank: 4}"), ("vllm-adapter", "{rank: 4}")])
def test_weights_arrive_after_sleep(llama, monkeypatch, backend, lora, device):
    """Only vLLM in this process sleeps. On a CPU, sleep frees nothing, but it does stop the engine."""
    monkeypatch.setattr("llm_rl.sampling.vllm.sampler.needs_sleep", lambda policy: True)
    monkeypatch.setattr(Rig, "sync", lambda rig: None)
    with closing(Rig(backend, device, llama, f"model.lora={lora}")) as rig:
        monkeypatch.undo()
        engine = rig.sampler._llm.llm_engine
        for seed in range(2):  # it starts asleep, and then sleeps for an update
            assert engine.is_sleeping()
            with pytest.raises(TrainingError, match="without current weights"):
                rig.sampler.take_finished([])
            tiny.shake(rig.policy, seed=seed)
            rig.sync()
            assert not engine.is_sleeping()
            assert rig.gap(rig.sample()) < rig.noise
            rig.sampler.release_memory()


@VLLM
@pytest.mark.cuda
def test_a_sleeping_vllm_neither_holds_nor_caps_memory_nor_counts_in_the_peak(llama):
    ranks = Ranks(torch.device("cuda"))
    with closing(Rig("vllm", "cuda", llama, "sampling.memory_share=0.6")) as rig:
        rig.sampler.release_memory()
        torch.empty(int(0.8 * ranks.memory_bytes), dtype=torch.uint8, device="cuda")
        assert ranks.peak_memory_bytes / ranks.memory_bytes == pytest.approx(0.8, abs=0.05)


@VLLM
def test_a_model_that_vllm_refuses_gets_a_way_out(model_folder):
    with pytest.raises(InputError, match=r"sampling\.backend=embedded"):
        Rig("vllm", "cpu", model_folder("gpt2", scale_attn_by_inverse_layer_idx=True))


@VLLM
def test_a_sync_that_vllm_does_not_wholly_take_is_an_error(llama):
    with closing(Rig("vllm", "cpu", llama)) as rig:
        from vllm import SamplingParams

        with pytest.raises(TrainingError, match="did not take all weights"):
            rig.sampler.load_weights(((n, w) for n, w in rig.policy.weights() if "1.mlp.down_proj" not in n), 1)
        with pytest.raises(TrainingError, match="without current weights"):
            rig.sample()
        # A request in flight holds cache blocks, which makes the real reset fail.
        llm = rig.sampler._llm
        settings = SamplingParams(max_tokens=50, detokenize=False)
        llm.llm_engine.add_request("in-flight", {"prompt_token_ids": LONG_PROMPT}, settings)
        llm.llm_engine.step()
        with pytest.raises(TrainingError, match="prefix cache"):
            rig.sync()


@VLLM
def test_an_adapter_that_vllm_accepts_and_does_not_apply_is_an_error(llama):
    with closing(Rig("vllm-adapter", "cpu", llama, "model.lora={rank: 4}")) as rig:
        misnamed = [(name.replace("layers.1", "blocks.1"), tensor) for name, tensor in rig.policy.weights()]
        with pytest.raises(TrainingError, match="of the adapter's"):
            rig.sampler.load_weights(misnamed, 1)


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
def test_prepacked_layers_give_the_plain_logits_and_leave_no_trace(model_folder, lora):
    policy = tiny.policy_for(tiny.recipe_for(model_folder("qwen2"), "model.dtype=bfloat16", f"model.lora={lora}"))
    tiny.shake(policy, 0.01)

    @torch.no_grad()
    def logits():
        return run_prompts(policy.scorer, PROMPTS, lambda *_: None)

    expected = logits()
    with prepacked(policy.model):
        assert ("forward" in vars(policy.model.lm_head)) == can_prepack(policy.model.device, torch.bfloat16)
        assert tiny.relative_error(logits(), expected) < 0.02
    tiny.shake(policy)
    assert tiny.relative_error(logits(), expected) > 0.1
