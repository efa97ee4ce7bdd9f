import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl import InputError
from llm_rl.config.mistakes import known_keys
from llm_rl.config.recipe_files import load_recipe, shipped_recipes, write_recipe

KEYS = sorted(dict(known_keys()))


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_survives_being_written_out(name, tmp_path):
    recipe = load_recipe(name)
    assert recipe.run.dir == f"runs/{name}"
    write_recipe(recipe, tmp_path / "copy.yaml")
    assert load_recipe(tmp_path / "copy.yaml") == recipe


def test_an_override_is_yaml_and_replaces_the_whole_value():
    overrides = ["optimizer.lr=1e-4", "model.lora.rank=8", "sampling={group_size: 3}", "rewards.0.weight=2"]
    recipe = load_recipe("quickstart", [*overrides, "data.system_prompt=1+1=2"])
    assert (recipe.optimizer.lr, recipe.model.lora.rank, recipe.rewards[0].weight) == (1e-4, 8, 2)
    assert (recipe.sampling.group_size, recipe.sampling.max_new_tokens) == (3, 512)
    assert recipe.data.system_prompt == "1+1=2"


@pytest.mark.parametrize(
    ("typed", "stop"),
    [
        ("####", ["####"]),
        ("Problem #", ["Problem #"]),
        ("Question:", ["Question:"]),
        (r'"\n\n"', ["\n\n"]),
        ("[a, 'Q:']", ["a", "Q:"]),
        ("[]", []),
    ],
)
def test_a_stop_string_is_taken_as_typed_unless_it_is_quoted_or_in_a_list(typed, stop):
    assert load_recipe("quickstart", [f"sampling.stop={typed}"]).sampling.stop == stop


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "Unknown key optimiser. Did you mean optimizer?"),
        ("run.lr=1", "Did you mean optimizer.lr?"),
        ("steps=1", "Did you mean run.steps?"),
        ("algorithm.loss.epsilom=0.1", "Unknown key algorithm.loss.epsilom. Did you mean algorithm.loss.epsilon?"),
        ("algorithm.loss.dual_clip=2", "applies only with type: clip"),
        ("algorithm.loss={type: trpo}", "set algorithm.epochs and minibatches to 1"),
        ("algorithm={loss: {type: trpo}, advantage: {type: gae}}", "no optimizer for gae"),
        ("algorithm.kl={coef: 0, target: 0.1}", "a coef above 0"),
        ("algorithm.loss.type=ppo", "must be one of 'clip', 'spo'"),
        ("algorithm.loss=spo", "must be a mapping such as {type: ...}"),
        ("algorithm.loss.cap=1.1", "algorithm.loss: cap must be above"),
        ("rewards=[{type: python}]", "needs rewards.0.function"),
        ("rewards=[math]", "rewards.0 must be a mapping"),
        ("model=gpt2", "model must be a mapping such as {name: ...}"),
        ("run.steps=true", "run.steps: must be a valid integer"),
        ("optimizer.lr=.nan", "finite"),
        ("sampling.group_size=1", "greater than or equal to 2"),
        ("data.holdout=0.1", "set one of them to null"),
        ("sampling.stop=['']", "sampling.stop.0: must have at least 1 character"),
        (f"sampling.stop={'x' * 257}", "must have at most 256 characters"),
        (f"sampling.stop={['x'] * 17}", "sampling.stop can list at most 16 items"),
        ("rewards=[]", "rewards must list at least 1 item"),
        ("sampling.servers=[]", "sampling.servers must list at least 1 item"),
        ("data.order=random", "must be 'shuffled' or 'file'"),
        ("run.steps", "key=value"),
        ("run.steps=[1", "not valid YAML"),
        ("run.steps.x=1", "Cannot set run.steps.x"),
    ],
)
def test_a_mistake_gets_its_fix(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe("quickstart", [override])


@given(
    st.sampled_from(KEYS) | st.text("ab.0", max_size=5),
    st.sampled_from(["null", "{}", "[]", "[1]", "{1: 2}", "-1", "2020-13-45"]) | st.text(max_size=12),
)
def test_any_override_gives_a_recipe_or_a_message(key, value):
    try:
        outcome = load_recipe("quickstart", [f"{key}={value}"]).model.name
    except InputError as error:
        outcome = str(error)
    assert outcome


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(tmp_path, encoding):
    (tmp_path / "r.yaml").write_bytes("model:\r\n  name: caf\u00e9\r\n\r\noptimizer: {lr: 2e-5}\r\n".encode(encoding))
    recipe = load_recipe(tmp_path / "r.yaml")
    assert (recipe.model.name, recipe.optimizer.lr) == ("caf\u00e9", 2e-5)


def test_a_repeated_key_is_not_silently_dropped(tmp_path):
    (tmp_path / "r.yaml").write_text("model: {name: a}\nrun: {steps: 1}\nrun: {seed: 1}\n")
    with pytest.raises(InputError, match=r"line 3.*duplicate key"):
        load_recipe(tmp_path / "r.yaml")
