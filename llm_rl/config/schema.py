"""Every setting of a recipe, with its type, default and description.

docs/settings.md and recipes/recipe.schema.json are generated from this file. After changing it, run
`python -m llm_rl.config.settings_page`. Descriptions are Markdown, and "docs/page.md" in one becomes a link.
"""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

import os
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, WrapSerializer, model_serializer, model_validator

from llm_rl.config.value_types import (
    Count,
    CountFromZero,
    Decay,
    EvaluationSamples,
    EvaluationTemperature,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Section,
    Seed,
    Share,
    one_or_more,
)
from reward_models import Format

DEFAULT_MEMORY_SHARE = 0.3


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    """The rank of the adapter's matrices."""
    alpha: Positive | None = None
    """The adapter's output is scaled by alpha / rank. Null means twice the rank."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """The layers to adapt, such as `[q_proj, v_proj]`. Null means every linear layer except the output layer."""


class ModelConfig(Section):
    name: Location
    """A name on the Hugging Face hub, or a folder. It can be a model, a LoRA adapter or a checkpoint."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision to compute in. `auto` is bfloat16 if the GPU or x86 CPU supports it. The master weights are
    always float32."""
    lora: LoraConfig | None = None
    """Train a LoRA adapter, as with `{rank: 16}`. Null trains all the weights."""


AnswerKind = Literal["text", "index_from_0", "index_from_1"]
LastReply = Literal["prefill", "reference"]


class Layout(Section):
    """How a row becomes a prompt. A source's own value takes precedence over the one in `data`."""

    prompt_column: str | None = None
    """The column that holds the prompt. Null finds it by its name. See docs/data.md#columns."""
    answer_column: str | None = None
    """The column that holds the gold answer. Null finds it by its name. See docs/data.md#columns."""
    template: str | None = None
    """Builds the prompt from `{prompt}` and any `{column}`, as in `Solve: {prompt}`."""
    answer_kind: AnswerKind | None = None
    """How a multiple-choice answer names its option. Null works it out from the rows.
    See docs/data.md#multiple-choice."""
    last_reply: LastReply | None = None
    """What to do with a conversation's last message if it is the assistant's: the model continues a `prefill`, and
    never sees a `reference`. Null works it out from the rows. See docs/data.md#conversations."""


class Source(Layout):
    """One data source. A bare string is short for `{name: ...}`."""

    name: Location
    """A file, a hub dataset, a benchmark such as `gsm8k`, `arithmetic` or `reasoning-gym:TASK`.
    See docs/data.md#sources."""
    config: str | None = None
    """The configuration of a hub dataset, such as `main`."""
    split: str | None = None
    """The split of a hub dataset, or the sheet of a workbook. Null means `train`, or `test` in `data.eval`."""
    options: dict[str, Any] | None = None
    """The options of a generated task. See docs/reasoning-gym.md#options."""
    weight: Positive | None = None
    """This source's relative share of the prompts in a mixture, whatever its size. Null counts as 1, but if no source
    has a weight, the sources are simply joined."""
    rewards: Annotated[list[str], Field(min_length=1), one_or_more(str, min_length=1)] | None = None
    """The names of the rewards that apply to this source. Null means all of them.
    See docs/data.md#rewards-in-a-mixture."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | os.PathLike) else value

    @model_serializer
    def _shortest_form(self) -> str | dict[str, Any]:
        given = {"name": self.name} | {key: value for key, value in self if value is not None}
        return given if len(given) > 1 else self.name


# A recipe may give null, one source or a list. The code always gets a list, which is written back in its shortest form.
Sources = Annotated[
    list[Source],
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [] if value is None else [value],
        json_schema_input_type=Location | Source | list[Location | Source] | None,
    ),
    WrapSerializer(lambda sources, dump: dump(sources)[0] if len(sources) == 1 else dump(sources) or None),
]


class DataConfig(Layout):
    train: Sources = []
    """The prompts to train on: one source, or a list of sources to mix. It is required, unless the rows are passed
    from Python."""
    eval: Sources = []
    """The held-out prompts to evaluate on, in the same form as `data.train`."""
    holdout: Share | None = None
    """The share of `data.train` to hold out for evaluation. Set this or `data.eval`, not both."""
    passes: Count | None = None
    """How many passes to make over the data. Null means one pass, or no limit if `run.steps` is set. With both set,
    the run ends at whichever comes first."""
    order: Literal["shuffled", "file"] = "shuffled"
    """`shuffled` shuffles each pass anew. `file` keeps the rows in order, as for a curriculum: the sources follow one
    another, or are interleaved if they have weights. A run cannot be resumed with another order."""
    system_prompt: str | None = None
    """A system prompt for every prompt that has none of its own."""
    chat_template: bool = True
    """Use the model's chat template, if it has one. If false, text is sent as it is."""
    chat_template_args: dict[str, Any] = {}
    """Arguments for the chat template, such as `{enable_thinking: false}`."""
    max_prompt_tokens: Count = 2048
    """Prompts with more tokens than this are dropped and counted."""

    @model_validator(mode="after")
    def _one_evaluation_set(self) -> Self:
        if self.eval and self.holdout:
            raise ValueError("eval and holdout both give evaluation data; set one of them to null")
        return self


class Weighted(Section):
    """The settings that every reward has."""

    weight: float = 1.0
    """The reward's weight in the sum that training maximises."""
    main: bool = False
    """Make this the main reward, which evaluations are scored by. Only one reward can be."""


class MathRewardConfig(Weighted):
    type: Literal["math"] = "math"
    """Scores 1 if the reply's final answer equals the gold answer, and otherwise 0."""
    format: Format | None = None
    """Accept answers only in this format. Null accepts any."""


class FormatRewardConfig(Weighted):
    type: Literal["format"] = "format"
    """Scores 1 if the reply gives one answer in the required format, whether it is right or wrong."""
    format: Format = "boxed"
    """The required format."""
    reasoning: bool = False
    """Also require one closed reasoning block at the start of the reply."""


class LengthRewardConfig(Weighted):
    type: Literal["length"] = "length"
    """Scores 0 up to `free_tokens`, and then falls evenly to -1 at `sampling.max_new_tokens`."""
    free_tokens: CountFromZero | None = None
    """How many tokens a reply may have without a penalty. Null means 80% of `sampling.max_new_tokens`."""


class ModelRewardConfig(Weighted):
    type: Literal["model"] = "model"
    """Scores a sequence classifier's logit or, if it has several labels, the probability of one of them."""
    name: Location
    """The classifier's hub name or folder."""
    label: str | None = None
    """The label whose probability is the score, for a classifier with several."""


class PythonRewardConfig(Weighted):
    type: Literal["python"] = "python"
    """Scores what your own function returns. See docs/rewards.md#your-own-function."""
    function: str
    """The function, as `file.py:name` or `module:name`."""


class StringCheckConfig(Weighted):
    type: Literal["string_check"] = "string_check"
    """Scores 1 if two texts match, like OpenAI's string-check grader. See docs/rewards.md#string-checks."""
    input: str = "{{sample.output_text}}"
    """The text to check. `{{sample.output_text}}` is the reply without its reasoning."""
    reference: str = "{{item.answer}}"
    """The text to compare it with. `{{item.NAME}}` is a column of the row."""
    operation: Literal["eq", "ne", "like", "ilike"] = "eq"
    """`eq` and `ne` compare exactly. `like` asks whether the input contains the reference, and `ilike` asks the same
    in any letter case."""


RewardConfig = Annotated[
    MathRewardConfig
    | FormatRewardConfig
    | LengthRewardConfig
    | ModelRewardConfig
    | PythonRewardConfig
    | StringCheckConfig,
    Field(discriminator="type"),
]


def _server_url(address: str) -> str:
    url = address if "://" in address else f"http://{address}"
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
        raise ValueError("must be an address such as node-3:8000, with no user or password")
    return url.rstrip("/").removesuffix("/v1")


Servers = Annotated[
    list[Annotated[str, AfterValidator(_server_url)]],
    AfterValidator(lambda urls: list(dict.fromkeys(urls))),
    Field(min_length=1, max_length=1024),
    BeforeValidator(
        lambda value: value.replace(",", " ").split() if isinstance(value, str) else value,
        json_schema_input_type=str | Annotated[list[str], Field(min_length=1)],
    ),
]
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class SamplingConfig(Section):
    backend: Literal["auto", "vllm", "server", "embedded"] = "auto"
    """The sampler. `auto` uses `sampling.servers` if they are set, then vLLM if it is installed for this device, and
    otherwise the embedded sampler. See docs/hardware.md#samplers."""
    prompts_per_step: Annotated[int, Field(ge=1, le=65_536)] = 16
    """How many prompts a step trains on, over all ranks."""
    group_size: Annotated[int, Field(ge=2, le=4096)] = 8
    """How many replies are sampled for each prompt."""
    max_new_tokens: Count = 512
    """The longest reply, in tokens. A reply that reaches it is cut off."""
    stop: Annotated[list[StopString], Field(max_length=16), one_or_more(StopString, max_length=16)] = []
    """Strings that end a reply, such as `["</answer>"]`: up to 16, of 1 to 256 characters each. The reply keeps the
    token that completes the string, and does not count as cut off."""
    temperature: Annotated[float, Field(ge=0.01, le=2)] = 1.0  # the range that vLLM honours
    """The temperature for training. Training always samples from the whole distribution, with no top-p or top-k."""
    memory_share: Share | None = None
    """The sampler's share of the device's memory. Null means what is free on a GPU, and 0.3 on a CPU.
    See docs/hardware.md#the-samplers-share."""
    max_gap: Positive = 0.1
    """The run stops if the sampler's log-probabilities differ from the learner's by more than this, on average.
    See docs/hardware.md#the-sampler-gap."""
    drop_flat: str | None = None
    """Turns on dynamic sampling. Name a reward, such as `math`: a group whose replies all get the same score from it
    is dropped and replaced. Where that reward does not apply, the sum of the rewards decides.
    See docs/algorithms.md#dynamic-sampling."""
    max_refills: Annotated[int, Field(ge=0, le=100)] = 3
    """With `drop_flat`, a step samples at most `max_refills` × `prompts_per_step` extra prompts."""
    tensor_parallel: Count = 1
    """How many GPUs each vLLM engine uses."""
    servers: Servers | None = None
    """The addresses of up to 1,024 vLLM servers, as a list or separated by commas. With `backend: server`, null means
    `127.0.0.1:8000`. See docs/scaling.md#vllm-servers."""
    max_staleness: Annotated[int, Field(ge=0, le=16)] = 2
    """With servers, how many steps old the weights that drew a sample may be. With 0, sampling and training do not
    overlap."""
    transfer: Literal["files", "nccl"] = "files"
    """How full weights reach the servers. A LoRA adapter always goes as a file."""

    @property
    def share_or_default(self) -> float:
        """`memory_share`, or a fixed share if it is null. On a GPU, the run's memory plan has filled it in."""
        return self.memory_share or DEFAULT_MEMORY_SHARE


class _Loss(Section):
    @property
    def band(self) -> tuple[float, float]:
        """The lowest and highest probability ratio that is not clipped.

        A loss that has no `epsilon` gets 0.8 to 1.2, which only the metrics use.
        """
        epsilon = getattr(self, "epsilon", 0.2)
        return 1 - epsilon, 1 + (getattr(self, "epsilon_high", None) or epsilon)


class _Clipped(_Loss):
    epsilon: Share = 0.2
    """The probability ratio is clipped to between 1 - `epsilon` and 1 + `epsilon`."""
    epsilon_high: Positive | None = None
    """A separate limit for the upper side, which is then 1 + `epsilon_high`. Null means `epsilon`."""


DualClip = Annotated[float, Field(gt=1)] | None


class ClipLoss(_Clipped):
    type: Literal["clip"] = "clip"
    """PPO's clipped surrogate. A token has no gradient once its ratio is clipped in the direction of its advantage."""
    dual_clip: DualClip = 3.0
    """Where the advantage is negative, the ratio counts as at most this. Null removes the limit."""


class PlainClipLoss(_Clipped):
    type: Literal["plain_clip"] = "plain_clip"
    """The clipped ratio times the advantage. A token has no gradient once its ratio is clipped on either side."""


class CispoLoss(_Clipped):
    type: Literal["cispo"] = "cispo"
    """CISPO. The clipped ratio is a constant weight on the log-probability, so every token keeps a gradient."""


class GspoLoss(_Clipped):
    type: Literal["gspo"] = "gspo"
    """GSPO. It is `clip` on the geometric mean of a reply's ratios, so a reply is clipped as a whole."""
    epsilon: Share = 4e-4
    """As for `clip`. The default is small, because a whole reply's ratio moves far less than one token's."""
    dual_clip: DualClip = 3.0
    """Where the advantage is negative, the ratio counts as at most this. Null removes the limit."""


class SpoLoss(_Loss):
    type: Literal["spo"] = "spo"
    """Simple Policy Optimization. It has a quadratic penalty on the ratio in place of clipping."""
    epsilon: Share = 0.2
    """The ratio is pulled toward 1 + `epsilon` where the advantage is positive, and 1 - `epsilon` where it is
    negative."""
    cap: float | None = 2.0
    """Above this ratio, the surrogate is linear in the log of the ratio. It must exceed 1 + `epsilon`. Null removes
    the cap."""

    @model_validator(mode="after")
    def _cap_is_past_the_maximum(self) -> Self:
        if self.cap is not None and self.cap <= 1 + self.epsilon:
            raise ValueError(f"cap must be above 1 + epsilon ({1 + self.epsilon:g}), or null")
        return self


class AdaptiveKlLoss(_Loss):
    type: Literal["adaptive_kl"] = "adaptive_kl"
    """A penalty on the KL from the policy at the start of the step, with a coefficient that adapts."""
    coef: Positive = 1.0
    """The penalty's coefficient at the start of the run."""
    target: Positive = 0.01
    """The KL that each step should move the policy by."""


class TvLoss(_Loss):
    type: Literal["tv"] = "tv"
    """A penalty on the total-variation distance from the policy at the start of the step."""
    coef: Positive = 1.0
    """The penalty's coefficient."""


class TrpoLoss(_Loss):
    type: Literal["trpo"] = "trpo"
    """TRPO. It takes one natural-gradient step on each batch, and ignores `optimizer`. See docs/algorithms.md#trpo."""
    target: Positive = 0.01
    """The largest KL that a step may move the policy by."""


class PythonLoss(_Loss):
    type: Literal["python"] = "python"
    """Your own surrogate. It takes each token's log-ratio and advantage, and returns the values to maximise."""
    function: str
    """The function, as `file.py:name` or `module:name`."""


LossConfig = Annotated[
    ClipLoss | SpoLoss | PlainClipLoss | CispoLoss | GspoLoss | AdaptiveKlLoss | TvLoss | TrpoLoss | PythonLoss,
    Field(discriminator="type"),
]
Aggregation = Literal["token", "completion", "constant"]


class AdvantageConfig(Section):
    type: Literal["grpo", "mean", "rloo", "batch", "gae"] = "grpo"
    """`mean` subtracts the group's mean reward. `grpo` also divides by the group's standard deviation, and `batch` by
    the whole step's. `rloo` subtracts the mean of the group's other rewards. `gae` trains a critic."""
    std_floor: Positive = 0.05
    """The smallest standard deviation to divide by, so that tiny differences in reward stay small."""
    gamma: Fraction = 1.0
    """The discount factor of `gae`."""
    lam: Fraction = 0.95
    """The λ of `gae`. Lower values rely more on the critic."""


class KlConfig(Section):
    coef: NonNegative = 0.02
    """The penalty's coefficient. With 0, no reference model is loaded."""
    target: Positive | None = None
    """If set, the coefficient is adjusted after each step to bring the KL toward this value."""

    @model_validator(mode="after")
    def _target_needs_a_coef(self) -> Self:
        if self.target and not self.coef:
            raise ValueError("a target needs a coef above 0 to start from")
        return self


class AlgorithmConfig(Section):
    loss: LossConfig = ClipLoss()
    """The surrogate objective, chosen by its `type`. See docs/algorithms.md#surrogates."""
    advantage: AdvantageConfig = AdvantageConfig()
    """How rewards become advantages. See docs/algorithms.md#advantages."""
    kl: KlConfig = KlConfig()
    """A penalty on the KL from the model that the run started with. See docs/algorithms.md#kl-penalty."""
    entropy_bonus: NonNegative = 0.0
    """The coefficient of a bonus for the policy's entropy."""
    aggregation: Aggregation = "token"
    """How the tokens' losses are averaged. `token` weights all tokens equally, and `completion` all replies.
    `constant` divides each reply's sum by `sampling.max_new_tokens`. See docs/algorithms.md#aggregation."""
    epochs: Count = 1
    """How many times to go through each step's batch."""
    minibatches: Count = 1
    """How many optimizer steps to take in each epoch."""
    mask_truncated: bool = False
    """Leave replies that were cut off out of the loss."""

    @model_validator(mode="after")
    def _trpo_takes_one_step(self) -> Self:
        if self.loss.type == "trpo" and self.epochs * self.minibatches > 1:
            raise ValueError("trpo takes one step on the whole batch; set algorithm.epochs and minibatches to 1")
        if self.loss.type == "trpo" and self.advantage.type == "gae":
            raise ValueError("trpo has no optimizer for gae's value head; choose another algorithm.advantage.type")
        return self


class OptimizerConfig(Section):
    lr: NonNegative | None = None
    """The peak learning rate. Null means 2e-6, or 2e-5 with LoRA, which needs about ten times more."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` lower the learning rate toward zero at the end of the run."""
    warmup_steps: CountFromZero = 0
    """The learning rate rises to its peak over this many steps. They are steps of the run, not optimizer steps."""
    beta1: Decay = 0.9
    """The decay rate of Adam's average of the gradients."""
    beta2: Decay = 0.99
    """The decay rate of Adam's average of the squared gradients."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay. It applies to every trained parameter."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm. Null turns clipping off."""


class MemoryConfig(Section):
    micro_batch_tokens: Count | None = None
    """The most tokens in one forward pass. Null means as many as fit."""
    activation_checkpointing: bool | None = None
    """Recompute activations in the backward pass, to save memory. Null turns it on only if it is needed."""


class EvaluationConfig(Section):
    limit: Count | None = 500
    """Evaluate on at most this many held-out prompts, evenly spaced. Null takes all of them."""
    samples: EvaluationSamples = 1
    """How many replies are sampled for each prompt."""
    temperature: EvaluationTemperature = 0.0
    """The temperature for evaluation. 0 is greedy."""


class RunConfig(Section):
    dir: Location = "runs/run"
    """The run's folder. For a recipe in a file, the default is `runs/NAME`, after the file's name."""
    steps: Count | None = None
    """How many steps to train. Null leaves it to `data.passes`."""
    seed: Seed = 0
    """The seed for the order of the data, for sampling, and for LoRA's initial weights."""
    save_every: CountFromZero = 50
    """Save a checkpoint every this many steps. 0 turns that off. The last step is always saved."""
    save_minutes: NonNegative = 60.0
    """Also save when the last checkpoint is this many minutes old. 0 turns that off."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints keep the optimizer state that a resume needs."""
    keep_weights: Literal["all", "best"] = "all"
    """Which of the older checkpoints keep their weights: all of them, or only the one with the best score.
    See docs/runs.md#checkpoints."""
    eval_every: CountFromZero = 50
    """Evaluate every this many steps, and also before the first step and after the last. 0 turns evaluation off."""
    patience_seconds: Annotated[float, Field(ge=1)] = 300.0
    """How long a rank or a server may be silent before it counts as lost. See docs/scaling.md#faults."""
    reward_timeout_seconds: Annotated[float, Field(gt=0, le=1e6)] = 60.0
    """How long one call of your reward function may take. See docs/rewards.md#when-it-fails."""
    trackers: Annotated[list[str], one_or_more(str)] = []
    """Trackers that also get the metrics, such as `[tensorboard, wandb]`. See docs/runs.md#trackers."""


class Recipe(Section):
    """The settings of a training run. Only `model.name` and `data.train` are required."""

    model: ModelConfig
    """The model to train."""
    data: DataConfig = DataConfig()
    """Where the prompts come from, and how they are shown to the model."""
    rewards: Annotated[list[RewardConfig], Field(min_length=1)] = [MathRewardConfig()]
    """A list of rewards, each chosen by its `type`. A reply's reward is their weighted sum. See docs/rewards.md."""
    sampling: SamplingConfig = SamplingConfig()
    """How replies are sampled for training."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    """How scored replies become a gradient."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """The settings of AdamW and its learning rate."""
    memory: MemoryConfig = MemoryConfig()
    """These trade speed for memory, and never change the gradient. See docs/hardware.md#memory."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """How the held-out prompts are scored during training. `run.eval_every` says how often."""
    run: RunConfig = RunConfig()
    """The run's folder, length, checkpoints and logging."""

    @model_validator(mode="after")
    def _trpo_is_in_fp32(self) -> Self:
        if self.algorithm.loss.type == "trpo":
            if self.model.dtype == "bfloat16":
                raise ValueError("trpo's conjugate gradients need float32; set model.dtype=auto")
            vars(self)["model"] = self.model.model_copy(update={"dtype": "float32"})  # the recipe is frozen
        return self

    @model_validator(mode="after")
    def _one_main_reward(self) -> Self:
        if sum(reward.main for reward in self.rewards) > 1:
            raise ValueError("only one of the rewards can have main: true")
        return self

    @property
    def peak_lr(self) -> float:
        """`optimizer.lr`, or its default for this kind of training."""
        if self.optimizer.lr is not None:
            return self.optimizer.lr
        return 2e-5 if self.model.lora else 2e-6
