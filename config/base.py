"""The strict base model for user input, and formatting of its validation errors."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from gradchord.config.errors import UserError, suggest_name


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        if cls.model_config["extra"] == "forbid":
            for key in raw_value:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest_name(str(key), cls.model_fields)}")
        # A section whose lines are all commented out parses as None, and should get its defaults.
        return {key: value for key, value in raw_value.items() if value is not None}

    @classmethod
    def parse(cls, raw_value: Any, key_path: Sequence[str] = ()) -> Self:
        try:
            return cls.model_validate(raw_value)
        except ValidationError as error:
            raise UserError(format_validation_error(error, key_path)) from None


def format_validation_error(error: ValidationError, key_path: Sequence[str] = ()) -> str:
    """Format the first error as `path.to.key: message`."""
    first_error = error.errors()[0]
    path = ".".join(map(str, [*key_path, *first_error["loc"]]))
    if first_error["type"] == "value_error":
        message = str(first_error["ctx"]["error"])
    elif first_error["type"] == "model_type":
        message = f"expected keys with values, got {first_error['input']!r:.80}"
    elif first_error["type"] == "string_pattern_mismatch":
        message = f"contains an invalid character, got {first_error['input']!r:.80}"
    else:
        message = f"{first_error['msg'].removeprefix('Input ')}, got {first_error['input']!r:.80}"
    return f"{path}: {message}" if path else message
