"""How an evaluation samples. `llm-rl eval`, `llm_rl.evaluate` and the service all take their options from here."""

from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator
from pydantic_core import PydanticUseDefault

from llm_rl.config.value_types import Count, EvaluationSamples, EvaluationTemperature, Section, Seed
from llm_rl.errors import InputError


class EvaluationOptions(Section):
    """Each field is a command-line flag, a field of the service's request, and a keyword of `llm_rl.evaluate`."""

    samples: EvaluationSamples = 1
    """Replies to each problem; default: 1."""
    temperature: EvaluationTemperature | None = None
    """The temperature; default: 0 (greedy) with one sample, and with more, the run's training temperature or 1."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens that together have this probability; default: 1."""
    max_new_tokens: Count | None = None
    """The longest reply, in tokens; default: the run's limit, or 512."""
    limit: Count | None = None
    """Score only this many problems, evenly spaced; default: all."""
    seed: Seed = 0
    """The seed for sampling, which all targets share; default: 0."""

    @field_validator("samples", "top_p", "seed", mode="before")
    @classmethod
    def _none_means_the_default(cls, value: Any) -> Any:
        if value is None:
            raise PydanticUseDefault
        return value

    @classmethod
    def checked(cls, **options: Any) -> Self:
        """Returns these options, or raises `InputError` for the first that is not valid."""
        try:
            return cls(**options)
        except ValidationError as error:
            problem = error.errors()[0]
            name = flag_for(str(problem["loc"][0])).removeprefix("--")
            raise InputError(
                f"{problem['msg'].replace('Input should', f'{name} must')} (got {problem['input']!r})."
            ) from None

    def as_flags(self) -> list[str]:
        """Returns the options as arguments of `llm-rl eval`, such as `["--samples=8", "--top-p=0.9"]`."""
        values = self.model_dump(include=set(EvaluationOptions.model_fields), exclude_defaults=True)
        return [f"{flag_for(name)}={value}" for name, value in values.items()]


def flag_for(option: str) -> str:
    """Returns an option's command-line flag, such as `--top-p` for `top_p`."""
    return f"--{option.replace('_', '-')}"
