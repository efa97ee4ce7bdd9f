"""Tiny random models, and the naive computations that the product must reproduce."""

import json
import random
import string
from functools import cache

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from llm_rl.config.recipe_files import load_recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.engine import STATE_KINDS
from llm_rl.learner.update import Learner
from llm_rl.policy.description import describe_model
from llm_rl.policy.model import load_policy
from llm_rl.policy.tensor_files import write_tensors
from llm_rl.records import Episode, Rollout

CPU = Ranks(torch.device("cpu"))
BOS, EOS, END_OF_TURN = 0, 1, 2
PIECES = ["<s>", "</s>", "<end>", "?", *string.digits, *string.ascii_lowercase, *" +-*=:\nW"]
VOCABULARY = 64  # more than the tokenizer knows, as in many real models
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if terse %}={% endif %}{% endif %}"
)

WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **WINDOWED},
    "qwen3": {"tie_word_embeddings": False},
    "mistral": {"sliding_window": 5},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8, **WINDOWED},
    "gemma3_text": WINDOWED,
    "olmo2": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "gpt_neox": {"intermediate_size": 128},
    "granite": {"logits_scaling": 4.0},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
MULTIMODAL = {  # settings of the language model, and of the vision tower
    "qwen3_5": (_QWEN_TEXT, _QWEN_VISION),
    "qwen3_5_moe": (
        _QWEN_TEXT
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
        },
        _QWEN_VISION,
    ),
    "gemma3": (WINDOWED, _VISION | {"image_size": 16, "patch_size": 8}),
    "gemma4": (
        WINDOWED
        | {
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 8,
            "global_head_dim": 32,
            "pad_token_id": EOS,
        },
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 32}, _VISION | {"image_size": 16, "patch_size": 8}),
}


FIRST_ORDER = [
    *(f"loss: {{type: {name}}}" for name in ("clip", "plain_clip", "spo", "cispo", "gspo", "adaptive_kl", "tv")),
    "loss: {type: python, function: 'tests.tiny:soft_clip'}",
]


def soft_clip(log_ratio, advantages):
    return 0.2 * (log_ratio / 0.2).tanh() * advantages


def make_model(architecture, **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,  # large enough that what a token attends to changes its prediction
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    if architecture in ("gpt2", "gpt_neox", "mamba"):
        for key in ("num_key_value_heads", "head_dim", "intermediate_size"):
            del settings[key]
    torch.manual_seed(0)
    if architecture in MULTIMODAL:
        text, vision = MULTIMODAL[architecture]
        parts = {"text_config": settings | text | overrides, "vision_config": vision}
        config = AutoConfig.for_model(architecture, **parts, tie_word_embeddings=True)
        return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    config = AutoConfig.for_model(architecture, **settings | ARCHITECTURES[architecture] | overrides)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def make_tokenizer():
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(PIECES)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=["<end>"],
        chat_template=TEMPLATE,
    )


def save_model(folder, architecture="llama", **config):
    make_model(architecture, **config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    # Sampling settings that a careless sampler would obey, in a form that transformers loads but will not save.
    generation = {
        "eos_token_id": [EOS, END_OF_TURN],
        "top_k": 1,
        "top_p": 0.1,
        "repetition_penalty": 2.0,
        "pad_token_id": -1,
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return str(folder)


def recipe_for(model, *overrides):
    base = {
        "model": {"name": model, "dtype": "float32"},
        "sampling": {"backend": "embedded", "prompts_per_step": 4, "group_size": 4, "max_new_tokens": 8},
        "optimizer": {"max_grad_norm": None},
    }
    return load_recipe(base, overrides)


def policy_for(recipe, ranks=CPU):
    return load_policy(describe_model(recipe.model.name), recipe, ranks)


def learner_for(model, *overrides, ranks=CPU):
    recipe = recipe_for(model, *overrides)
    return Learner(policy_for(recipe, ranks), recipe, ranks)


def load_naive(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def naive_logprobs(model, rollouts, temperature=1.0):
    """Returns each rollout's log-probabilities, from one padded batch with full logits."""
    rows = [[*rollout.prompt_ids, *rollout.episode.token_ids] for rollout in rollouts]
    width = max(map(len, rows))
    ids = torch.tensor([row + [EOS] * (width - len(row)) for row in rows], device=model.device)
    mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=model.device)
    logprobs = (model(input_ids=ids, attention_mask=mask).logits.float() / temperature).log_softmax(-1)
    chosen = logprobs[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
    return [chosen[i, len(rollout.prompt_ids) - 1 : len(rows[i]) - 1] for i, rollout in enumerate(rollouts)]


def make_rollouts(
    model=None, shape=((9, (1, 2, 14, 30, 31)), (1, (6, 3)), (17, (12, 12, 1))), advantages=None, prefix=0
):
    """`shape` lists a prompt's length with its completions' lengths. `model` stands as the sampler.

    `prefix` further tokens go before every prompt.
    """
    rng, rollouts = random.Random(0), []
    shared = tuple(rng.choices(range(VOCABULARY), k=prefix))
    for prompt_length, lengths in shape:
        prompt = shared + tuple(rng.choices(range(VOCABULARY), k=prompt_length))
        for length in lengths:
            advantage = advantages[len(rollouts)] if advantages else rng.uniform(-1, 1)
            completion = Episode([*rng.choices(range(3, VOCABULARY), k=length - 1), EOS], [-4.0] * length, "end_token")
            rollouts.append(Rollout(prompt, completion, [float(advantage)] * length))
    if model is not None:
        for rollout, logprobs in zip(rollouts, naive_logprobs(model, rollouts), strict=True):
            rollout.episode.logprobs[:] = logprobs.tolist()
    return rollouts


def naive_gradient(model, rollouts, denominator=None):
    """Returns the gradient of -sum(A log p) / denominator(rollout), which is the loss at ratio 1 and KL 0."""
    denominator = denominator or (lambda rollout: sum(each.trained_tokens for each in rollouts))
    pairs = zip(rollouts, naive_logprobs(model, rollouts), strict=True)
    return gradient_of(-sum(r.advantages[0] * logprobs.sum() / denominator(r) for r, logprobs in pairs), model)


def gradient_of(loss, model):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values()), materialize_grads=True), strict=True))


def applied_gradient(learner):
    """After one step, Adam's first moment is a tenth of the raw gradient, on any engine."""
    assert learner.optimizer_steps == 1
    return {name: moment * 10 for name, moment in learner.state("exp_avg")}


def snapshot(learner, kind="master"):
    return {name: tensor.clone() for name, tensor in learner.state(kind)}


def save_checkpoint(learner, folder):
    """Saves the learner's model and master weights. Returns the master weights, except those of a value head."""
    (folder / "training").mkdir(parents=True)
    learner.policy.save(folder, learner.weights_to_save())
    write_tensors(learner.state("master"), folder / "training", "master")
    return {name: master for name, master in snapshot(learner).items() if not name.startswith("value_head")}


def relative_error(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = (torch.cat([side[name].flatten().cpu() for name in expected]) for side in (actual, expected))
    return ((actual.double().cpu() - expected.double().cpu()).norm() / expected.double().cpu().norm()).item()


@torch.no_grad()
def shake(policy, size=0.05, seed=0):
    """Changes every trained weight, as a very large update would."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in policy.trained_parameters().values():
        parameter += (size * torch.randn(parameter.shape, generator=generator)).to(parameter)


def digit_share(completions, **_):
    """A reward that a tiny random model can learn in a few steps."""
    return [sum(character.isdigit() for character in text) / 8 for text in completions]


# The two precisions see slightly different gradients. Steps that round away give 1, and a lossy restore 0.5.
SMALL_UPDATE_TOLERANCE = 0.25


def small_update_error(folder, ranks):
    """Returns the relative error of 100 bf16 steps at 1e-6, restored half-way, against plain torch's steps in fp32."""
    return relative_error(_small_updates(folder, "bfloat16", ranks), _small_updates_in_fp32(folder))


@cache
def _small_updates_in_fp32(folder):
    return _small_updates(folder, "float32", CPU)


def _small_updates(folder, dtype, ranks):
    rollouts = make_rollouts(shape=[(4, (6, 9))])
    for rollout in rollouts:  # pins the sampler weight at its cap, so that the gradient barely drifts
        rollout.episode.logprobs[:] = [-50.0] * rollout.trained_tokens
    settings = (folder, f"model.dtype={dtype}", "algorithm.kl.coef=0")
    learner = learner_for(*settings, ranks=ranks)
    start = snapshot(learner)
    for step in range(100):
        if step == 50 and dtype == "bfloat16":
            learner = restored(learner, learner_for(*settings, ranks=ranks))
        learner.update(rollouts, lr=1e-6)
    return {name: value - start[name] for name, value in learner.state("master")}


def restored(source, target):
    state = {kind: snapshot(source, kind) for kind in STATE_KINDS}
    target.restore(lambda kind, name: state[kind][name], source.optimizer_steps)
    target.coefficients = source.coefficients
    return target
