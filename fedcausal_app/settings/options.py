"""`Options`: the base of every group of settings, with its checks and its messages."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from fedcausal_app.errors import InputError, unknown


class Options(BaseModel):
    """A frozen, validated group of settings. Outside Python, keys have hyphens for `_`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        alias_generator=lambda name: name.rstrip("_").replace("_", "-"),
        populate_by_name=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _truth_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind not in (bool, bool | None):
            raise ValueError("it is not a switch, so true and false make no sense")
        return value

    @classmethod
    def describe(cls, prefix: str = "") -> dict[str, tuple[Any, str]]:
        """Each key's default and meaning."""
        return {
            f"{prefix}{field.alias}": (
                None if field.is_required() else field.default,
                field.description or "",
            )
            for field in cls.model_fields.values()
            if not field.exclude
        }

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`, whose keys users write with `prefix` in front."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = f"{prefix}{problem['loc'][0]}" if problem["loc"] else ""
            reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
            if problem["type"] == "extra_forbidden":
                raise unknown_key(key, cls.describe(prefix)) from None
            where = f"Bad value {problem['input']!r} for {key!r}: " if key else ""
            raise InputError(f"{where}{reason}.") from None


def unknown_key(key: str, valid: Iterable[str]) -> InputError:
    """The error for a key that is not among `valid`, with the nearest as a suggestion."""
    return unknown("setting", key, valid, hint="`fedcausal list settings` shows them all.")


def below(group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values whose keys are `group.KEY`, by `KEY`."""
    prefix = f"{group}."
    return {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
