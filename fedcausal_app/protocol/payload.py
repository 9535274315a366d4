"""The base class of every request and reply."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from fedcausal_app.common.arrays import Arrays, join, select

# The type of a field that holds named arrays. They travel as raw numbers, beside the JSON.
ArrayGroup = Annotated[Arrays, SkipValidation, Field(exclude=True)]


class Payload(BaseModel):
    """A message's content. It travels as JSON and arrays, so nothing is ever unpickled."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        ser_json_inf_nan="constants",  # so that the server can say that a loss has diverged
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )

    @classmethod
    def array_fields(cls) -> list[str]:
        """The names of the fields that hold arrays."""
        return [name for name, field in cls.model_fields.items() if field.exclude]

    def arrays(self) -> Arrays:
        """All its arrays, each named `field/name`."""
        return join({name: getattr(self, name) for name in self.array_fields()})

    def with_arrays(self, arrays: Arrays) -> Self:
        """A copy that holds these arrays, which are named as `arrays` names them."""
        return self.replace(**{name: select(arrays, name) for name in self.array_fields()})

    def replace(self, **changes: object) -> Self:
        """A copy with other values in some fields."""
        return self.model_copy(update=changes)
