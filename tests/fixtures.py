"""Fixtures for all tests. They are not in conftest.py, so that xdist's controller need not import torch."""

import json
import logging
from functools import cache

import pytest
from hypothesis import settings
from transformers import AutoConfig

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SEVEN_BILLION = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Returns a function that saves a tiny random model once, and returns its path."""

    @cache
    def save(architecture="llama", **config):
        return tiny.save_model(tmp_path_factory.mktemp(architecture), architecture, **config)

    return save


@pytest.fixture(scope="session")
def llama(model_folder):
    return model_folder("llama")


@pytest.fixture(scope="session")
def adapter(llama, tmp_path_factory):
    """A saved adapter of rank 4 for `llama`, whose B matrices are not zero."""
    folder, policy = tmp_path_factory.mktemp("adapter"), tiny.policy_for(tiny.recipe_for(llama, "model.lora={rank: 4}"))
    tiny.shake(policy)
    policy.save(folder, policy.weights())
    return str(folder)


@pytest.fixture
def recipe(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")  # only there are runs repeatable bit for bit
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"item {number}"}) + "\n" for number in range(14)))
    return tiny.recipe_for(
        llama,
        f"data={{train: {data}, holdout: 0.25}}",
        f"rewards=[{{type: python, function: '{tiny.__file__}:digit_share'}}]",
        "algorithm={loss: {type: spo}, minibatches: 2}",
        "optimizer.lr=1e-3",
        "evaluation={temperature: 1, samples: 8}",
        f"run={{dir: {tmp_path / 'run'}, steps: 6, save_every: 2, eval_every: 3}}",
    )


@pytest.fixture
def large(tmp_path):
    """Qwen2.5-7B's shape, with no weights."""
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 32768}
    AutoConfig.for_model("qwen2", **SEVEN_BILLION, **heads).save_pretrained(tmp_path / "large")
    tiny.make_tokenizer().save_pretrained(tmp_path / "large")
    return str(tmp_path / "large")


@pytest.fixture
def warnings(caplog, monkeypatch):
    """Works like `caplog`, even after the command has given llm-rl's log a handler of its own."""
    monkeypatch.setattr(logging.getLogger("llm_rl"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("llm_rl"), "propagate", False)
    return caplog
