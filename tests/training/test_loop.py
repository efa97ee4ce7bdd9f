"""Whole runs on a tiny model."""

import shutil
import statistics
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llm_rl
from llm_rl.config.recipe_files import load_recipe
from llm_rl.rollouts.collector import Collector
from llm_rl.runs.folder import RunFolder
from llm_rl.sampling.embedded.sampler import EmbeddedSampler
from llm_rl.sampling.stopping import StopRule
from tests import tiny
from tests.launching import ROOT, read_lines
from tests.run_folders import contents, masters, repeatable
from tests.stop_strings import assert_stopped_at_the_strings, train_and_check_stop_strings

BACKENDS = ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)]
TUNINGS = pytest.mark.parametrize("lora", ["null", "{rank: 8}"], ids=["full", "lora"])


def interrupted_at(call):
    calls = []

    def digit_share(completions):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return tiny.digit_share(completions)

    return digit_share


@TUNINGS
@pytest.mark.parametrize("backend", BACKENDS)
def test_reward_rises_and_the_checkpoint_is_the_trained_model(recipe, llama, backend, lora):
    settings = ["run.steps=16", "run.save_every=0", f"model.lora={lora}", f"sampling.backend={backend}"]
    result = llm_rl.train(recipe, settings)
    assert [row["step"] for row in result.evaluations] == [0, 3, 6, 9, 12, 15, 16]
    assert result.evaluations[-1]["reward"] > result.evaluations[0]["reward"] + 0.2
    assert max(row["sampler_gap"] for row in result.metrics) < 1e-3
    assert result.metrics[0]["kl"] == 0 < result.metrics[-1]["kl"]

    saved = AutoModelForCausalLM.from_pretrained(result.checkpoint)
    assert all(torch.equal(saved.get_parameter(name), value) for name, value in masters(result).items())
    assert AutoTokenizer.from_pretrained(result.checkpoint).chat_template == tiny.TEMPLATE

    # A new run starts from the checkpoint: the same held-out score shows that evaluation saw the newest weights.
    again = llm_rl.train(
        recipe, [*settings, "run.steps=1", f"model.name={result.checkpoint}", f"run.dir={result.run_dir}2"]
    )
    assert again.evaluations[0]["reward"] == result.evaluations[-1]["reward"]
    assert again.metrics[0]["kl"] == 0


@pytest.mark.cuda
@TUNINGS
@pytest.mark.parametrize("backend", BACKENDS)
def test_reward_rises_on_a_gpu_across_a_resume(recipe, monkeypatch, backend, lora):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    settings = ["model.dtype=auto", f"model.lora={lora}", f"sampling.backend={backend}"]
    llm_rl.train(recipe, settings)
    result = llm_rl.train(recipe, [*settings, "run.steps=16"])
    assert result.evaluations[-1]["reward"] > result.evaluations[0]["reward"] + 0.2


def test_the_run_folder_holds_what_the_docs_say(recipe):
    result = llm_rl.train(recipe)
    folder = result.run_dir
    assert load_recipe(folder / "recipe.yaml") == recipe
    saved = {path.name for path in (folder / "checkpoints").iterdir()}
    assert saved == {"step-2", "step-4", "step-6", result.best_checkpoint.name}
    assert read_lines(folder / "metrics.jsonl") == result.metrics
    documented = "".join((ROOT / "docs" / page).read_text() for page in ("runs.md", "evaluation.md"))
    assert [
        key for key in result.metrics[0] | result.evaluations[0] if f"`{key.split('/')[0]}`" not in documented
    ] == []
    rollouts = read_lines(folder / "rollouts" / "step-6.jsonl")
    assert statistics.fmean(row["reward"] for row in rollouts) == result.metrics[-1]["reward"]
    assert sum(row["tokens"] for row in rollouts) == result.metrics[-1]["completion_tokens"]
    assert all(row["reward"] == tiny.digit_share([row["completion"]])[0] for row in rollouts)


@TUNINGS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_an_interrupted_run_ends_like_an_unbroken_one(recipe, tmp_path, backend, dtype, lora):
    settings = [f"model.lora={lora}", f"model.dtype={dtype}", f"sampling.backend={backend}"]
    unbroken = llm_rl.train(recipe, [*settings, f"run.dir={tmp_path / 'unbroken'}"])
    for call in (3, 5):  # between checkpoints, in step 2 and then in step 5
        with pytest.raises(KeyboardInterrupt):
            llm_rl.train(recipe, settings, rewards=interrupted_at(call))
    run = Path(recipe.run.dir)
    with (run / "metrics.jsonl").open("a") as torn:
        torn.write('{"step": 4, "rew')
    (run / "checkpoints" / ".step-6.partial" / "training").mkdir(parents=True)
    resumed = llm_rl.train(recipe, settings)
    assert repeatable(resumed.metrics) == repeatable(unbroken.metrics)
    assert resumed.evaluations == unbroken.evaluations
    assert tiny.relative_error(masters(resumed), masters(unbroken)) == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_stop_strings_hold_in_training_and_evaluation(recipe, backend):
    result = train_and_check_stop_strings(recipe, [f"sampling.backend={backend}"])
    evaluation = llm_rl.evaluate(result.checkpoint, samples=32, rewards=tiny.digit_share)
    assert_stopped_at_the_strings(evaluation.results[0]["replies"])


def test_the_loop_trains_on_stored_batches_with_no_sampler(recipe, tmp_path, monkeypatch):
    stored = []
    next_batch = Collector.next_batch
    monkeypatch.setattr(Collector, "next_batch", lambda collector: stored.append(next_batch(collector)) or stored[-1])
    sampled = llm_rl.train(recipe, ["run.eval_every=0", f"run.dir={tmp_path / 'sampled'}"])

    class StoredBatches:
        def advance_to(self, progress, last_step):
            self.step = progress.step

        def next_batch(self):
            return stored[self.step]

        def state_dict(self):
            return {"prompts_seen": 4 * (self.step + 1), "unfinished": []}

    monkeypatch.setattr("llm_rl.training.starting.start_sampler", lambda *_: SimpleNamespace(close=lambda: None))
    monkeypatch.setattr("llm_rl.training.starting.Collector", lambda *_: StoredBatches())
    replayed = llm_rl.train(recipe, ["run.eval_every=0"])
    assert repeatable(replayed.metrics) == repeatable(sampled.metrics)
    assert tiny.relative_error(masters(replayed), masters(sampled)) == 0


def test_a_finished_run_is_left_alone_and_can_be_extended(recipe):
    first = llm_rl.train(recipe)
    before = contents(first.run_dir)
    assert llm_rl.train(recipe) == first
    assert contents(first.run_dir) == before
    longer = llm_rl.train(recipe, ["run.steps=7", "optimizer.lr=1e-5", "memory.micro_batch_tokens=20"])
    assert longer.metrics[:6] == first.metrics
    assert longer.metrics[6]["lr"] == 1e-5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("run.seed=1", "run.seed"),
        ("data.system_prompt=hi", "data.system_prompt"),
        ("algorithm.loss={type: clip}", "algorithm.loss.type"),
        ("model.lora={}", "model.lora"),
        ("model.name=OTHER", "model.name"),
    ],
)
def test_another_run_is_never_overwritten(recipe, model_folder, change, named):
    before = contents(llm_rl.train(recipe, ["run.steps=1"]).run_dir)
    with pytest.raises(llm_rl.InputError, match=f"holds another run.*{named}.*run.dir"):
        llm_rl.train(recipe, [change.replace("OTHER", model_folder("qwen3"))])
    assert contents(recipe.run.dir) == before


def test_a_changed_dataset_is_noticed_and_a_moved_one_is_not(recipe, tmp_path):
    llm_rl.train(recipe, ["run.steps=1"])
    moved = Path(shutil.move(recipe.data.train[0].name, tmp_path / "moved.jsonl"))
    assert len(llm_rl.train(recipe, ["run.steps=2", f"data.train={moved}"]).metrics) == 2
    moved.write_text(moved.read_text().replace("item 3", "item 33"))
    with pytest.raises(llm_rl.InputError, match="another run"):
        llm_rl.train(recipe, [f"data.train={moved}"])


def test_a_template_that_renders_differently_tomorrow_does_not_block_a_resume(recipe, llama, tmp_path):
    model = Path(shutil.copytree(llama, tmp_path / "model"))
    (model / "chat_template.jinja").write_text("{{ strftime_now('%f') }}" + tiny.TEMPLATE)
    llm_rl.train(recipe, [f"model.name={model}", "run.steps=1"])
    assert len(llm_rl.train(recipe, [f"model.name={model}", "run.steps=2"]).metrics) == 2


def test_logs_outlive_their_checkpoints(recipe):
    folder = llm_rl.train(recipe, ["run.steps=1"]).run_dir
    shutil.rmtree(folder / "checkpoints")
    before = contents(folder)
    with pytest.raises(llm_rl.InputError, match="checkpoints are gone"):
        llm_rl.train(recipe)
    assert contents(folder) == before


def test_a_run_that_died_before_its_first_step_does_not_hold_the_folder(recipe):
    with pytest.raises(KeyboardInterrupt):
        llm_rl.train(recipe, rewards=interrupted_at(2))
    assert [row["step"] for row in llm_rl.train(recipe, ["model.lora={}", "run.steps=1"]).evaluations] == [0, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").write_text("version 1"), "Cannot load the weights"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot load the weights"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer files"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), "not a causal language model"),
    ],
)
def test_a_damaged_model_folder_gets_a_message(recipe, model_folder, tmp_path, damage, message):
    damage(model := Path(shutil.copytree(model_folder("gemma2"), tmp_path / "model")))
    with pytest.raises(llm_rl.InputError, match=message):
        llm_rl.train(recipe, [f"model.name={model}"])


def test_a_foreign_or_busy_folder_is_refused(recipe, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(llm_rl.InputError, match="not a run folder"):
        llm_rl.train(recipe, [f"run.dir={tmp_path}"])
    assert contents(tmp_path) == before
    other = RunFolder(recipe.run.dir)
    other.claim()
    with pytest.raises(llm_rl.InputError, match="Another process"):
        llm_rl.train(recipe)


def test_a_sampler_that_holds_another_policy_stops_the_run(recipe, monkeypatch):
    class NeverSynced(EmbeddedSampler):
        def load_weights(self, weights, version):
            pass

    stale = NeverSynced(tiny.policy_for(recipe).scorer, StopRule(frozenset({tiny.EOS}), tiny.make_tokenizer()), 1 << 30)
    monkeypatch.setattr("llm_rl.training.starting.start_sampler", lambda *_: stale)
    with pytest.raises(llm_rl.TrainingError, match="different policies"):
        llm_rl.train(recipe, ["optimizer.lr=1e-2"])


def test_samples_differ_over_steps_and_seeds_and_duplicate_prompts_stay_separate_groups(recipe, tmp_path):
    replies = []
    for seed in (0, 1):
        settings = [
            f"run={{dir: {tmp_path / str(seed)}, steps: 2, seed: {seed}}}",
            "optimizer.lr=0",
            "data.holdout=null",
        ]
        folder = llm_rl.train(recipe, settings, dataset=[{"prompt": "same"}]).run_dir
        for step in (1, 2):
            rows = read_lines(folder / "rollouts" / f"step-{step}.jsonl")
            groups = [[row for row in rows if row["group"] == number] for number in range(4)]
            assert all(abs(sum(row["advantage"] for row in group)) < 1e-9 for group in groups)
            replies += [tuple(row["completion"] for row in group) for group in groups]
    assert len(set(replies)) == 16


def test_python_objects_and_passes_over_the_data(recipe):
    seen = []

    def by_level(prompts, completions, level, **_):
        seen.extend(zip((prompt[0]["content"] for prompt in prompts), level, strict=True))
        return [None if n == 0 else len(reply[0]["content"]) for reply, n in zip(completions, level, strict=True)]

    rows = [{"prompt": [{"role": "user", "content": f"q{n}"}], "level": n} for n in range(6)]
    settings = ["run.steps=null", "data.passes=2", "run.eval_every=0", "data.holdout=null"]
    result = llm_rl.train(recipe, settings, rewards=[by_level], dataset=datasets.Dataset.from_list(rows))
    assert (len(result.metrics), result.evaluations) == (3, [])
    assert sorted(seen) == sorted([(f"q{n}", n) for n in range(6)] * 2 * 4)


@pytest.mark.parametrize("architecture", ["lfm2", "qwen3_moe", "gpt2"])
@TUNINGS
@pytest.mark.slow
def test_other_architectures_train_save_and_resume(recipe, model_folder, architecture, lora):
    settings = [
        f"model.name={model_folder(architecture)}",
        f"model.lora={lora}",
        "memory.activation_checkpointing=true",
    ]
    llm_rl.train(recipe, [*settings, "run.steps=1"])
    result = llm_rl.train(recipe, [*settings, "run.steps=2"])
    assert result.metrics[1]["sampler_gap"] < 1e-4 < result.metrics[1]["kl"]
    saved = AutoModelForCausalLM.from_pretrained(result.checkpoint)
    assert all(torch.equal(saved.get_parameter(name), value) for name, value in masters(result).items())


def test_tensorboard_gets_each_step_once_across_a_resume(recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    llm_rl.train(recipe, ["run.trackers=tensorboard", "run.steps=3"])
    shutil.rmtree(Path(recipe.run.dir, "checkpoints", "step-3"))
    result = llm_rl.train(recipe, ["run.trackers=[tensorboard]"])
    events = EventAccumulator(str(result.run_dir / "tensorboard")).Reload()
    for tag, rows in {"reward": result.metrics, "eval/reward": result.evaluations}.items():
        assert [(e.step, e.value) for e in events.Scalars(tag)] == [
            (r["step"], pytest.approx(r["reward"])) for r in rows
        ]
    for name, cause in {"wandb": "not installed", "board": "Choose from"}.items():
        with pytest.raises(llm_rl.InputError, match=cause):
            llm_rl.train(recipe, [f"run.trackers={name}"])
