"""The recipe's schema. docs/recipes.md describes every key."""

import os
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WrapSerializer,
    model_serializer,
    model_validator,
)

Location = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda v: os.path.expanduser(v) if isinstance(v, str | os.PathLike) else v),
]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]

DEFAULT_MEMORY_SHARE = 0.3


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    alpha: Positive | None = None
    targets: Annotated[list[str], Field(min_length=1)] | None = None


class ModelConfig(Section):
    name: Location
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    lora: LoraConfig | None = None


AnswerKind = Literal["text", "index_from_0", "index_from_1"]
LastReply = Literal["prefill", "reference"]


class Layout(Section):
    """How a row becomes a prompt. A source's own settings take precedence over those of `data`."""

    prompt_column: str | None = None
    answer_column: str | None = None
    template: str | None = None
    answer_kind: AnswerKind | None = None
    last_reply: LastReply | None = None


class Source(Layout):
    """A file, a hub dataset or `arithmetic`. A bare string stands for `{name: ...}`."""

    name: Location
    config: str | None = None
    split: str | None = None
    options: dict[str, Any] | None = None
    weight: Positive | None = None
    rewards: Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | os.PathLike) else value

    @model_serializer
    def _shortest_form(self) -> str | dict[str, Any]:
        given = {"name": self.name} | {key: value for key, value in self if value is not None}
        return given if len(given) > 1 else self.name


Sources = Annotated[
    list[Source],
    BeforeValidator(lambda value: value if isinstance(value, list) else [] if value is None else [value]),
    WrapSerializer(lambda sources, dump: dump(sources)[0] if len(sources) == 1 else dump(sources) or None),
]


class DataConfig(Layout):
    train: Sources = []
    eval: Sources = []
    holdout: Share | None = None
    passes: Count | None = None
    order: Literal["shuffled", "file"] = "shuffled"
    system_prompt: str | None = None
    chat_template: bool = True
    chat_template_args: dict[str, Any] = {}
    max_prompt_tokens: Count = 2048

    @model_validator(mode="after")
    def _one_evaluation_set(self) -> Self:
        if self.eval and self.holdout:
            raise ValueError("eval and holdout both give evaluation data; set one of them to null")
        return self


AnswerFormat = Literal["boxed", "tags", "hash", "line"]


class Weighted(Section):
    weight: float = 1.0
    main: bool = False


class MathRewardConfig(Weighted):
    type: Literal["math"] = "math"
    format: AnswerFormat | None = None


class FormatRewardConfig(Weighted):
    type: Literal["format"] = "format"
    format: AnswerFormat = "boxed"
    reasoning: bool = False


class LengthRewardConfig(Weighted):
    type: Literal["length"] = "length"
    free_tokens: Annotated[int, Field(ge=0)] | None = None


class ModelRewardConfig(Weighted):
    type: Literal["model"] = "model"
    name: Location
    label: str | None = None


class PythonRewardConfig(Weighted):
    type: Literal["python"] = "python"
    function: str


class StringCheckConfig(Weighted):
    type: Literal["string_check"] = "string_check"
    input: str = "{{sample.output_text}}"
    reference: str = "{{item.answer}}"
    operation: Literal["eq", "ne", "like", "ilike"] = "eq"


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
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
    AfterValidator(lambda urls: list(dict.fromkeys(urls))),
    Field(min_length=1, max_length=1024),
]
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class SamplingConfig(Section):
    backend: Literal["auto", "vllm", "server", "embedded"] = "auto"
    prompts_per_step: Annotated[int, Field(ge=1, le=65_536)] = 16
    group_size: Annotated[int, Field(ge=2, le=4096)] = 8
    max_new_tokens: Count = 512
    stop: Annotated[list[StopString], Field(max_length=16), BeforeValidator(_as_list)] = []
    temperature: Annotated[float, Field(ge=0.01, le=2)] = 1.0  # the range that vLLM honours
    memory_share: Share | None = None
    max_gap: Positive = 0.1
    drop_flat: str | None = None
    max_refills: Annotated[int, Field(ge=0, le=100)] = 3
    tensor_parallel: Count = 1
    servers: Servers | None = None
    max_staleness: Annotated[int, Field(ge=0, le=16)] = 2
    transfer: Literal["files", "nccl"] = "files"

    @property
    def share_or_default(self) -> float:
        """On a GPU, a run's memory plan fills in `memory_share`. Elsewhere, null stands for a fixed share."""
        return self.memory_share or DEFAULT_MEMORY_SHARE


class _Loss(Section):
    @property
    def band(self) -> tuple[float, float]:
        """The ratios that count as near 1. For a surrogate without an epsilon, it serves only the metrics."""
        epsilon = getattr(self, "epsilon", 0.2)
        return 1 - epsilon, 1 + (getattr(self, "epsilon_high", None) or epsilon)


class _Clipped(_Loss):
    epsilon: Share = 0.2
    epsilon_high: Positive | None = None


DualClip = Annotated[float, Field(gt=1)] | None


class ClipLoss(_Clipped):
    type: Literal["clip"] = "clip"
    dual_clip: DualClip = 3.0


class PlainClipLoss(_Clipped):
    type: Literal["plain_clip"] = "plain_clip"


class CispoLoss(_Clipped):
    type: Literal["cispo"] = "cispo"


class GspoLoss(_Clipped):
    type: Literal["gspo"] = "gspo"
    epsilon: Share = 4e-4  # a mean over a completion moves far less than one token's ratio
    dual_clip: DualClip = 3.0


class SpoLoss(_Loss):
    type: Literal["spo"] = "spo"
    epsilon: Share = 0.2
    cap: float | None = 2.0

    @model_validator(mode="after")
    def _cap_is_past_the_maximum(self) -> Self:
        if self.cap is not None and self.cap <= 1 + self.epsilon:
            raise ValueError(f"cap must be above 1 + epsilon ({1 + self.epsilon:g}), or null")
        return self


class AdaptiveKlLoss(_Loss):
    type: Literal["adaptive_kl"] = "adaptive_kl"
    coef: Positive = 1.0
    target: Positive = 0.01


class TvLoss(_Loss):
    type: Literal["tv"] = "tv"
    coef: Positive = 1.0


class TrpoLoss(_Loss):
    type: Literal["trpo"] = "trpo"
    target: Positive = 0.01


class PythonLoss(_Loss):
    type: Literal["python"] = "python"
    function: str


LossConfig = Annotated[
    ClipLoss | SpoLoss | PlainClipLoss | CispoLoss | GspoLoss | AdaptiveKlLoss | TvLoss | TrpoLoss | PythonLoss,
    Field(discriminator="type"),
]
Aggregation = Literal["token", "completion", "constant"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class AdvantageConfig(Section):
    type: Literal["grpo", "mean", "rloo", "batch", "gae"] = "grpo"
    std_floor: Positive = 0.05
    gamma: Fraction = 1.0
    lam: Fraction = 0.95


class KlConfig(Section):
    coef: NonNegative = 0.02
    target: Positive | None = None

    @model_validator(mode="after")
    def _something_to_steer(self) -> Self:
        if self.target and not self.coef:
            raise ValueError("a target needs a coef above 0 to start from")
        return self


class AlgorithmConfig(Section):
    loss: LossConfig = ClipLoss()
    advantage: AdvantageConfig = AdvantageConfig()
    kl: KlConfig = KlConfig()
    entropy_bonus: NonNegative = 0.0
    aggregation: Aggregation = "token"
    epochs: Count = 1
    minibatches: Count = 1
    mask_truncated: bool = False

    @model_validator(mode="after")
    def _trpo_takes_one_step(self) -> Self:
        if self.loss.type == "trpo" and self.epochs * self.minibatches > 1:
            raise ValueError("trpo takes one step on the whole batch; set algorithm.epochs and minibatches to 1")
        if self.loss.type == "trpo" and self.advantage.type == "gae":
            raise ValueError("trpo has no optimizer for gae's value head; choose another algorithm.advantage.type")
        return self


class OptimizerConfig(Section):
    lr: NonNegative | None = None
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0


class MemoryConfig(Section):
    micro_batch_tokens: Count | None = None
    activation_checkpointing: bool | None = None


class EvaluationConfig(Section):
    limit: Count | None = 500
    samples: Annotated[int, Field(ge=1, le=4096)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0


class RunConfig(Section):
    dir: Location = "runs/run"
    steps: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    save_every: Annotated[int, Field(ge=0)] = 50
    save_minutes: NonNegative = 60.0
    keep_checkpoints: Count = 2
    keep_weights: Literal["all", "best"] = "all"
    eval_every: Annotated[int, Field(ge=0)] = 50
    patience_seconds: Annotated[float, Field(ge=1)] = 300.0
    reward_timeout_seconds: Annotated[float, Field(gt=0, le=1e6)] = 60.0
    trackers: Annotated[list[str], BeforeValidator(_as_list)] = []


class Recipe(Section):
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: Annotated[list[RewardConfig], Field(min_length=1)] = [MathRewardConfig()]
    sampling: SamplingConfig = SamplingConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    memory: MemoryConfig = MemoryConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="after")
    def _trpo_is_in_fp32(self) -> Self:
        if self.algorithm.loss.type == "trpo":
            if self.model.dtype == "bfloat16":
                raise ValueError("trpo's conjugate gradients need float32; set model.dtype=auto")
            vars(self)["model"] = self.model.model_copy(update={"dtype": "float32"})
        return self

    @model_validator(mode="after")
    def _one_main_reward(self) -> Self:
        if sum(reward.main for reward in self.rewards) > 1:
            raise ValueError("only one of the rewards can have main: true")
        return self

    @property
    def peak_lr(self) -> float:
        if self.optimizer.lr is not None:
            return self.optimizer.lr
        return 2e-5 if self.model.lora else 2e-6
