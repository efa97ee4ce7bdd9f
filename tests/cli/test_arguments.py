import inspect
import subprocess
import sys

import pytest

import llm_rl
from llm_rl.cli.main import COMMANDS, main
from llm_rl.evaluation.eval_options import EvaluationOptions

SLOW_LIBRARIES = {"torch", "transformers", "datasets", "numpy", "fastapi", "rich"}


def modules_imported_by(*command_lines):
    """Returns the top-level modules that a fresh process has imported after running these `--help` command lines."""
    code = f"""
import contextlib, sys
from llm_rl.cli.main import main
for words in {command_lines!r}:
    with contextlib.suppress(SystemExit):
        main(words)
print(*sys.modules, file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count("usage: llm-rl") == len(command_lines)
    return set(done.stderr.split())


@pytest.fixture
def calls(monkeypatch):
    """Replaces `llm_rl.evaluate`, and returns the list of the keywords that it gets."""
    calls = []
    monkeypatch.setattr(llm_rl, "evaluate", lambda **keywords: calls.append(keywords))
    return calls


def test_help_imports_nothing_slow():
    assert not modules_imported_by(["--help"]) & {*SLOW_LIBRARIES, "pydantic", "reward_models"}
    assert not modules_imported_by(*([name, "--help"] for name in COMMANDS)) & SLOW_LIBRARIES


def test_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"llm-rl {llm_rl.__version__}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: COMMAND"),
        (["trian", "quickstart"], "invalid choice: 'trian'"),
        (["train"], "required: RECIPE"),
        (["train", "quickstart", "--steps", "3"], "unrecognized arguments: --steps"),
        (["grade", "a.csv", "b.csv"], "unrecognized arguments: b.csv"),
        (["grade", "a.csv", "--format", "json"], "boxed"),
        (["eval", "model", "--samples", "1.5"], "must be a whole number"),
    ],
)
def test_a_usage_error_exits_2(capsys, words, message):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(words)
    assert message in capsys.readouterr().err


def test_overrides_apply_in_order_on_both_sides_of_an_option(capfd):
    overrides = ["data.system_prompt=first", "data.template=a {prompt}", "--limit", "1", "data.template=b {prompt}"]
    assert main(["data", "arithmetic", *overrides]) == 0
    (line,) = capfd.readouterr().out.splitlines()
    assert '"content": "first"' in line
    assert '"content": "b ' in line


def test_one_option_takes_several_values(calls):
    main(["eval", "a", "b", "--data", "gsm8k", "math500", "--set", "x=1", "y=2", "--data=c"])
    (call,) = calls
    assert (call["targets"], call["data"], call["overrides"]) == (["a", "b"], ["gsm8k", "math500", "c"], ["x=1", "y=2"])


def test_evaluation_options_survive_the_command_line(calls):
    options = {"samples": 3, "temperature": 0.0, "top_p": 0.5, "max_new_tokens": 7, "limit": 9, "seed": 11}
    assert options.keys() == EvaluationOptions.model_fields.keys()
    main(["eval", "model", *EvaluationOptions(**options).as_flags()])
    assert {name: calls[0][name] for name in options} == options


def test_evaluate_has_a_keyword_for_each_option_with_the_same_default():
    parameters = inspect.signature(llm_rl.evaluate).parameters
    defaults = EvaluationOptions().model_dump()
    assert {name: parameters[name].default for name in defaults} == defaults
    assert EvaluationOptions(**dict.fromkeys(defaults)) == EvaluationOptions()
