"""The base class of the schema's sections, and the value types that several settings share."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """A group of settings. It is immutable, refuses unknown keys, and never converts one type to another."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def _expand_home(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def one_or_more(item: Any, **limits: Any) -> BeforeValidator:
    """Returns a validator that lets a single string stand for a list of one. `item` and `limits` are for editors."""
    return BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value,
        json_schema_input_type=item | Annotated[list[item], Field(**limits)],
    )


Location = Annotated[str, Field(min_length=1), BeforeValidator(_expand_home)]
"""A path, or a name on the Hugging Face hub."""
Count = Annotated[int, Field(ge=1)]
CountFromZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
EvaluationSamples = Annotated[int, Field(ge=1, le=4096)]
EvaluationTemperature = Annotated[float, Field(ge=0, le=2)]
