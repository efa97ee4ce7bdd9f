"""The API's request bodies. They follow the types of OpenAI's client, and any other field is refused."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from llm_rl.config.schema import RewardConfig
from llm_rl.evaluation.eval_options import EvaluationOptions

Name = Annotated[str, Field(min_length=1, max_length=512)]
Template = Annotated[str, Field(max_length=10_000)]
Count = Annotated[int, Field(ge=1, le=10**6)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
AutoCount = Literal["auto"] | Count
AutoFactor = Literal["auto"] | Annotated[float, Field(gt=0, le=1000)]
Rewards = Annotated[list[RewardConfig], Field(min_length=1, max_length=16)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, value: Any) -> Any:
        try:
            json.dumps(value, ensure_ascii=False, default=str).encode()
        except (UnicodeEncodeError, RecursionError):
            raise ValueError("has half of a surrogate pair, or is nested too deeply") from None
        return value


class StringCheckGrader(Body):
    type: Literal["string_check"]
    name: Name
    input: Template
    reference: Template
    operation: Literal["eq", "ne", "like", "ilike"]


class Hyperparameters(Body):
    batch_size: AutoCount = "auto"
    learning_rate_multiplier: AutoFactor = "auto"
    n_epochs: AutoCount = "auto"


class ReinforcementHyperparameters(Hyperparameters):
    compute_multiplier: AutoFactor = "auto"
    eval_interval: AutoCount = "auto"
    eval_samples: AutoCount = "auto"
    reasoning_effort: Literal["default"] = "default"


class Reinforcement(Body):
    grader: StringCheckGrader | None = None
    hyperparameters: ReinforcementHyperparameters = ReinforcementHyperparameters()


class Method(Body):
    type: Literal["reinforcement"]
    reinforcement: Reinforcement = Reinforcement()


class FineTuningRequest(Body):
    model: Name
    training_file: Name
    validation_file: Name | None = None
    method: Method | None = None
    hyperparameters: Hyperparameters | None = None
    seed: Seed | None = None
    suffix: Annotated[str, Field(pattern=r"^[\w. -]{0,64}$")] | None = None
    metadata: Metadata | None = None
    integrations: Annotated[list[Any], Field(max_length=0)] | None = None
    recipe: Name | None = Field(None, description="A shipped recipe's name.")
    overrides: Annotated[list[Template], Field(max_length=100)] = Field([], description="Each is key=value.")
    rewards: Rewards | None = Field(None, description="As in a recipe. They are added to the grader, if there is one.")


class EvaluationRequest(Body, EvaluationOptions):
    targets: Annotated[list[Name], Field(min_length=1, max_length=32)] = Field(
        description="Models on offer, fine-tuned models, checkpoints, or the ids of jobs for all their checkpoints."
    )
    data: Annotated[list[Name], Field(max_length=16)] = Field([], description="File ids, or names such as gsm8k.")
    # These two have no upper bound on the command line, but every count in a request has one.
    limit: Count | None = None
    max_new_tokens: Count | None = None
    rewards: Rewards | None = None


class Paging(BaseModel):
    model_config = ConfigDict(extra="forbid")

    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=10_000)] = 20
