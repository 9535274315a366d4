"""Put a payload into Flower's records, and take it out again."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedcausal_app._flower.serde import concatenated
from fedcausal_app.common.arrays import Arrays
from fedcausal_app.errors import RefusalError
from fedcausal_app.protocol import VERSION
from fedcausal_app.protocol.payload import Payload

P = TypeVar("P", bound=Payload)


class VersionError(RefusalError):
    """A message is of another version of the protocol."""

    def __init__(self, theirs: object) -> None:
        super().__init__(
            f"The server and a site have different releases of fedcausal: a message of protocol "
            f"version {theirs} reached one that speaks {VERSION}. Install the same release on both."
        )


@dataclass(frozen=True)
class FlatArrays:
    """One array for each dtype, since Flower's transfer time grows with the number of arrays."""

    record: ArrayRecord
    layout: str

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        """Join named arrays. `layout` keeps their names, dtypes and shapes."""
        record = ArrayRecord()
        for dtype in sorted({array.dtype.name for array in arrays.values()}):
            parts = [array.ravel() for array in arrays.values() if array.dtype.name == dtype]
            record[dtype] = concatenated(parts, dtype)
        layout = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
        return cls(record, json.dumps(layout))

    @classmethod
    def within(cls, content: RecordDict) -> Self:
        """Those of a packed payload, without a copy."""
        return cls(content.array_records["arrays"], str(content.config_records["config"]["layout"]))

    def restore(self) -> Arrays:
        """The named arrays. Raises `ValueError` if the layout does not fit the values."""
        remaining = {dtype: array.numpy() for dtype, array in self.record.items()}
        arrays = {}
        for name, dtype, shape in json.loads(self.layout):
            if not isinstance(name, str) or min(shape, default=0) < 0:
                raise ValueError("its layout is not one of names and shapes")
            values, remaining[dtype] = np.split(remaining[dtype], [math.prod(shape)])
            arrays[name] = values.reshape(shape)
        if any(len(values) for values in remaining.values()):
            raise ValueError("the message holds values that its layout does not name")
        return arrays


def pack(payload: Payload, flat: FlatArrays | None = None) -> RecordDict:
    """A message's content. `flat` replaces the payload's arrays, so messages can share a copy."""
    flat = flat or FlatArrays.of(payload.arrays())
    config = {"info": payload.model_dump_json(), "layout": flat.layout}
    return RecordDict(
        {"arrays": flat.record, "config": ConfigRecord({"protocol": VERSION, **config})}
    )


def unpack_fields(kind: type[P], content: RecordDict) -> P:
    """The payload without its arrays. Raises `VersionError` before anything else is read."""
    config = content.config_records["config"]
    if (version := config.get("protocol", 1)) != VERSION:
        raise VersionError(str(version)[:20])
    return kind.model_validate_json(str(config["info"]), strict=True)


def unpack(kind: type[P], content: RecordDict) -> P:
    """The payload of this `kind` in a message's content. Raises an error if it is not one."""
    payload, arrays = unpack_fields(kind, content), FlatArrays.within(content).restore()
    payload = payload.with_arrays(arrays)  # also replaces whatever the JSON had in their place
    if strays := arrays.keys() - payload.arrays().keys():
        raise ValueError(f"the array {min(strays)!r} belongs to no field")
    return payload


def to_record(arrays: Arrays) -> ArrayRecord:
    """One array for each tensor, as Flower's users expect."""
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """The named arrays of a record that has one for each tensor."""
    return {name: array.numpy() for name, array in record.items()}


def size_in_bytes(messages: Iterable[Message]) -> int:
    """The size of the messages' contents together."""
    contents = [message.content for message in messages if message.has_content()]
    return sum(record.count_bytes() for content in contents for record in content.values())
