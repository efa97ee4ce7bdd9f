import json
import re

import jsonschema_rs
import pytest

from llm_rl import InputError
from llm_rl.config.mistakes import known_keys
from llm_rl.config.recipe_files import load_recipe, parse_yaml, recipe_tree, shipped_recipes
from llm_rl.config.settings_page import generated_files
from tests.launching import ROOT

KEYS = set(dict(known_keys()))
SETTINGS = {key for key in KEYS if not any(other.startswith(f"{key}.") for other in KEYS)}


@pytest.fixture(scope="module")
def validator():
    return jsonschema_rs.validator_for(json.loads((ROOT / "recipes" / "recipe.schema.json").read_bytes()))


def with_a_model(text):
    return {"model": {"name": "m"}} | parse_yaml(text, "The example")


def test_the_generated_files_are_current():
    stale = [path for path, text in generated_files().items() if (ROOT / path).read_text(encoding="utf-8") != text]
    assert not stale, "Run python -m llm_rl.config.settings_page"


def test_every_setting_has_a_description():
    fields = ((key, section.model_fields[key.rpartition(".")[2]]) for key, section in known_keys())
    assert [key for key, field in fields if not field.description] == []


def test_the_page_lists_every_setting():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^\| `([\w.]+)`", page, re.MULTILINE))
    # The keys of a source, a reward and a loss are listed without the path to them.
    assert {re.sub(r"^(data\.train|data\.eval|rewards|algorithm\.loss)\.", "", key) for key in SETTINGS} <= listed


def test_there_are_few_settings():
    assert len([key for key in SETTINGS if not key.startswith("data.eval.")]) <= 110  # it repeats data.train's keys


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_names_the_schema_and_passes_it(validator, name):
    path = shipped_recipes()[name]
    text = path.read_text()
    assert (path.parent / text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")).is_file()
    validator.validate(parse_yaml(text, name))
    validator.validate(recipe_tree(load_recipe(name)))  # as a run's recipe.yaml has it


@pytest.mark.parametrize(
    "text",
    [
        "data: {train: a.csv, eval: null}",
        "data: {train: [a.csv, {name: b.csv, weight: 2, rewards: math}], eval: {name: c, rewards: [math]}}",
        "sampling: {stop: '</answer>', servers: 'a:1,b:2'}",
        "sampling: {stop: [a, b], servers: ['a:1']}",
        "run: {trackers: tensorboard}",
        "rewards: [{type: math}, {type: python, function: 'a.py:f', weight: 2}]",
        "algorithm: {loss: {type: gspo, dual_clip: null}}",
    ],
)
def test_the_schema_and_the_loader_accept_short_forms(validator, text):
    validator.validate(with_a_model(text))
    load_recipe(with_a_model(text))


@pytest.mark.parametrize(
    "text",
    [
        "optimiser: {lr: 1}",
        "sampling: {groupsize: 4}",
        "sampling: {group_size: 1}",
        "sampling: {stop: ['']}",
        "data: {order: shufled}",
        "data: {train: {nmae: a.csv}}",
        "data: {train: [{name: a.csv, wieght: 2}]}",
        "data: {train: {name: a.csv, rewards: []}}",
        "data: {train: ''}",
        "rewards: [{type: maths}]",
        "rewards: [{type: math, format: boxd}]",
        "algorithm: {loss: {cap: 3}}",
        "algorithm: {loss: {type: clip, cap: 3}}",
    ],
)
def test_the_schema_and_the_loader_reject_mistakes(validator, text):
    assert not validator.is_valid(with_a_model(text))
    with pytest.raises(InputError):
        load_recipe(with_a_model(text))
