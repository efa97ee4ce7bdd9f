import json
import subprocess
import sys

import datasets
import pytest
import torch
from safetensors.torch import load_file

import llm_rl
from llm_rl.cli.main import main
from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Source
from llm_rl.data import sources
from llm_rl.evaluation import target_sampler
from llm_rl.policy.description import describe_model
from llm_rl.sampling.embedded.sampler import EmbeddedSampler
from tests import tiny
from tests.launching import ROOT, launch
from tests.stop_strings import STOP_SETTING

BACKENDS = ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)]
ROWS = [{"prompt": f"item {number}", "answer": str(number)} for number in range(60)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture(scope="module", params=["null", "{rank: 8}"], ids=["full", "lora"])
def run(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    recipe = tiny.recipe_for(
        llama,
        f"model.lora={request.param}",
        f"data={{train: {write_rows(folder / 'rows.jsonl', ROWS)}, holdout: 0.7, template: 'say {{prompt}}'}}",
        f"rewards=[{{type: python, function: '{tiny.__file__}:digit_share'}}]",
        "sampling.max_new_tokens=8",
        "optimizer.lr=3e-3",
        "evaluation={temperature: 1, samples: 4}",
        f"run={{dir: {folder / 'run'}, steps: 24, save_every: 12, eval_every: 12}}",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        return llm_rl.train(recipe)


@pytest.fixture
def evaluate(llama):
    def run(rows=ROWS, targets=llama, backend="embedded", **options):
        options = {"max_new_tokens": 4, "overrides": [f"sampling.backend={backend}", "model.dtype=float32"]} | options
        return llm_rl.evaluate(targets, dataset=rows, **options)

    return run


def texts(evaluation):
    return [[reply["completion"] for reply in row["replies"]] for row in evaluation.results]


@pytest.mark.slow
def test_a_run_is_scored_as_in_training_through_one_sampler(run, tmp_path, monkeypatch, capfd):
    started, start = [], target_sampler.start_sampler
    monkeypatch.setattr(target_sampler, "start_sampler", lambda *given: started.append(1) or start(*given))
    outputs = ["--json", str(tmp_path / "out" / "e.json"), "--plot", str(tmp_path / "e.png")]
    assert main(["eval", str(run.run_dir), "--samples", "4", *outputs]) == 0
    report, out = json.loads((tmp_path / "out" / "e.json").read_text()), capfd.readouterr().out
    for row, in_training in zip(report["results"], run.evaluations, strict=True):
        assert {key: row[key] for key in in_training} == in_training
        assert len(row["replies"]) == 42 * 4
        assert row["replies"][0]["prompt"].startswith("say item")
    assert report["comparisons"][1]["verdict"] == "better"
    assert all(words in out for words in ("95% interval", "mean reward", "better", "picked from 3"))
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")
    assert (started, [path.name for path in (tmp_path / "out").iterdir()]) == ([1], ["e.json"])
    page = (ROOT / "docs" / "evaluation.md").read_text()
    assert all(f"`{key}`" in page for key in (*report, *report["comparisons"][0], "replies", "settings"))


def test_the_starting_model_gets_the_runs_prompts_on_other_data(run, llama, tmp_path):
    files = [write_rows(tmp_path / f"{name}.jsonl", [{"Question": name}]) for name in ("a", "b")]
    results = llm_rl.evaluate([llama, run.checkpoint], files).results
    assert [(row["step"], row["replies"][0]["prompt"]) for row in results] == [
        (step, f"say {name}") for step in (0, 24) for name in "ab"
    ]


@pytest.mark.vllm
def test_vllm_scores_a_run_as_the_embedded_sampler_does(run):
    embedded, vllm = (llm_rl.evaluate(run.run_dir, overrides=[f"sampling.backend={b}"]) for b in ("embedded", "vllm"))
    assert texts(vllm) == texts(embedded)
    assert texts(vllm)[0] != texts(vllm)[-1]


@pytest.mark.deepspeed
@pytest.mark.parametrize("run", ["null"], indirect=True)
def test_two_ranks_share_the_problems(run, tmp_path):
    table = launch("llm_rl", "eval", run.run_dir, "--samples", 4, "--json", tmp_path / "e.json", config="zero3")
    assert table.count("95% interval ") == 1
    results = json.loads((tmp_path / "e.json").read_text())["results"]
    assert [row["reward"] for row in results] == [row["reward"] for row in run.evaluations]


def test_an_adapter_alone_is_scored_with_its_changes(evaluate, llama, adapter):
    base, adapted = texts(evaluate(targets=[llama, adapter]))
    assert base != adapted
    (row,) = evaluate(targets=adapter, limit=1, overrides=["sampling.backend=embedded"]).results
    assert row["settings"]["dtype"] == "float32"


def test_two_copies_are_not_called_different(evaluate, llama):
    evaluation = evaluate(datasets.Dataset.from_list(ROWS), [llama, llama], samples=2)
    assert [(row["difference"], row["verdict"]) for row in evaluation.comparisons] == [(0, "cannot tell apart")]
    assert "cannot tell them apart" in str(evaluation)


def test_repeated_problems_do_not_narrow_the_interval(evaluate):
    once, often = (evaluate(ROWS * copies).results[0] for copies in (1, 32))
    assert (often["problems"], often["interval"]) == (60, once["interval"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_top_p_draws_from_just_the_nucleus(evaluate, llama, backend):
    def first_token(completions, completion_ids, log_extra):
        log_extra("token", [ids[0] for ids in completion_ids])
        return [0.0] * len(completions)

    options = {"samples": 200, "max_new_tokens": 1, "temperature": 2.0, "top_p": 0.3, "rewards": first_token}
    drawn = {reply["token"] for reply in evaluate(ROWS[:1], backend=backend, **options).results[0]["replies"]}
    messages = [{"role": "user", "content": ROWS[0]["prompt"]}]
    prompt = tiny.make_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    chances, tokens = (tiny.load_naive(llama)(prompt["input_ids"]).logits[0, -1] / 2).softmax(0).sort(descending=True)
    assert drawn == set(tokens[: int((chances.cumsum(0) < 0.3).sum()) + 1].tolist())


def test_an_interrupted_evaluation_samples_only_what_is_left(evaluate, monkeypatch, tmp_path):
    expected, sample, batches = evaluate(ROWS[:20], samples=8), EmbeddedSampler.sample, []

    def interrupted(sampler, requests):
        batches.append(len(requests))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return sample(sampler, requests)

    monkeypatch.setattr(EmbeddedSampler, "sample", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(ROWS[:20], samples=8)
    assert texts(evaluate(ROWS[:20], samples=8, seed=1)) != texts(expected)
    assert evaluate(ROWS[:20], samples=8) == expected
    assert batches == [8, 8, 8, 8, 4, 8, 4]
    assert not list((tmp_path / "cache").rglob("*.json"))


def test_a_share_that_would_now_hold_training_problems_is_refused(run):
    with pytest.raises(llm_rl.InputError, match="could now hold training problems"):
        llm_rl.evaluate(run.run_dir, overrides=["data.template=tell {prompt}"])


def test_another_model_gets_the_runs_conditions_and_another_run_is_pointed_out(run, adapter, recipe):
    other = llm_rl.train(recipe, ["run.steps=1"]).checkpoint
    evaluation = llm_rl.evaluate([adapter, run.checkpoint, other], ROWS[:2])
    assert [row["replies"][0]["prompt"] for row in evaluation.results] == ["say item 0", "say item 0", "item 0"]
    assert "differ in data.template," in evaluation.notes[-1]


def test_a_run_is_evaluated_from_another_folder_and_nothing_of_it_is_overwritten(recipe, tmp_path, monkeypatch, capfd):
    (tmp_path / "mine.py").write_text("def score(completions): return [1.0] * len(completions)")
    monkeypatch.chdir(tmp_path)
    llm_rl.train(recipe, ["run.steps=1", "data.train=data.jsonl", "rewards.0.function=mine.py:score"])
    monkeypatch.chdir(tmp_path / "run")
    assert [main(["eval", ".", "--json", "../e.json"]) for _ in range(2)] == [0, 0]
    for arguments in (
        ["eval", ".", "--json", "../data.jsonl"],
        ["eval", ".", "--json", "run.json"],
        ["eval", ".", "--json", "a.png", "--plot", "a.png"],
        ["eval", "checkpoints/step-2"],
        ["export", ".", "checkpoints/step-2"],
    ):
        assert main(arguments) == 2, arguments
    assert "one of its steps: [1]" in capfd.readouterr().err


def test_stop_strings_added_on_a_resume_apply_to_every_evaluation(recipe):
    def stop_reasons(evaluation):
        return {reply["stop_reason"] for row in evaluation.results for reply in row["replies"]}

    before = llm_rl.train(recipe, ["run.steps=1"])
    resumed = llm_rl.train(recipe, ["run.steps=2", STOP_SETTING])
    assert resumed.evaluations[0]["mean_length"] < before.evaluations[0]["mean_length"]
    assert "stop_string" in stop_reasons(llm_rl.evaluate(resumed.run_dir, samples=8))
    assert "stop_string" not in stop_reasons(llm_rl.evaluate(resumed.run_dir, samples=8, overrides="sampling.stop=[]"))


def test_a_run_trained_on_python_functions_is_not_graded_by_other_rewards(recipe):
    def brief(completions):
        return [float(len(text) < 4) for text in completions]

    result = llm_rl.train(recipe, ["run.steps=1"], rewards=brief)
    with pytest.raises(llm_rl.InputError, match="passed from Python"):
        llm_rl.evaluate(result.run_dir)
    assert "reward/brief" in llm_rl.evaluate(result.run_dir, rewards=brief).results[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no held-out data"),
        (["--data", "gone.jsonl"], "There is no file"),
        (["--data", "arithmetic", "--samples", "0"], "samples"),
        (["--data", "arithmetic", "--top-p", "0"], "top-p"),
        (["--data", "arithmetic", "--plot", "a.txt"], ".png"),
        (["--data", "arithmetic", "--json", "."], "Cannot write"),
        (["--data", "arithmetic", "--json", f"{__file__}/a.json"], "a folder that you can write to"),
        (["--data", "arithmetic", "--set", "optimizer.lr=1"], "options of their own"),
        (["./nowhere", "--data", "arithmetic"], "does not exist"),
    ],
)
def test_bad_input_exits_2_before_weights_load(llama, monkeypatch, capfd, arguments, message):
    monkeypatch.setattr(target_sampler, "load_policy", lambda *_: pytest.fail("weights were loaded"))
    assert main(["eval", llama, *arguments]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GSM8K", ("openai/gsm8k", "main", "test")),
        ("MATH-500", ("HuggingFaceH4/MATH-500", None, "test")),
        ("aime24", ("HuggingFaceH4/aime_2024", None, "train")),
        ("aime_2025", ("math-ai/aime25", None, "test")),
    ],
)
def test_benchmarks_have_names(monkeypatch, name, expected):
    monkeypatch.setattr(sources, "_dataset", lambda source, split: [{"asked": (source.name, source.config, split)}])
    assert sources.open_table(Source(name=name), "--data", "test")[0]["asked"] == expected


@pytest.mark.slow
def test_the_export_gives_the_trainers_logits_in_a_fresh_process(run, tmp_path, capfd):
    assert main(["export", str(run.run_dir), str(tmp_path / "model")]) == 0
    load = (
        "import sys, torch, transformers; model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]);"
        "torch.save(model(torch.arange(20)[None]).logits.detach(), sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", load, tmp_path / "model", tmp_path / "logits"], check=True)
    policy = tiny.policy_for(load_recipe(run.run_dir / "recipe.yaml"))
    policy.model.set_attn_implementation("eager")
    start = policy.model(torch.arange(20)[None]).logits
    policy.model.load_state_dict(load_file(run.checkpoint / "training" / "master.safetensors"), strict=False)
    logits = torch.load(tmp_path / "logits")
    assert tiny.relative_error(logits, policy.model(torch.arange(20)[None]).logits) < 1e-5
    assert tiny.relative_error(logits, start) > 0.1

    exported, card = describe_model(str(tmp_path / "model")), (tmp_path / "model" / "README.md").read_text()
    assert (exported.adapter, exported.tokenizer.chat_template) == (None, tiny.TEMPLATE)
    assert exported.stop_ids == {tiny.EOS, tiny.END_OF_TURN}
    assert all(words in card for words in (f"| 24 | {run.evaluations[-1]['score']:.3f} |", "say {prompt}"))
    assert main(["export", str(run.checkpoint), str(tmp_path / "model")]) == 2
    assert "not an empty folder" in capfd.readouterr().err


@pytest.mark.vllm
def test_the_export_loads_in_vllm(run, evaluate, tmp_path, monkeypatch):
    from llm_rl.sampling.vllm import sampler as colocated
    from llm_rl.sampling.vllm import startup as vllm_engine

    main(["export", str(run.checkpoint), str(tmp_path / "model")])
    expected, arguments = evaluate(targets=tmp_path / "model"), vllm_engine._arguments
    # vLLM reads the folder itself, and is sent nothing.
    monkeypatch.setattr(vllm_engine, "_arguments", lambda *given: arguments(*given) | {"load_format": "auto"})
    monkeypatch.setattr(colocated.VllmSampler, "load_weights", lambda sampler, *_: setattr(sampler, "_version", 0))
    assert texts(evaluate(targets=tmp_path / "model", backend="vllm")) == texts(expected)
