"""What travels between the server and a site, and how it is put into Flower's records."""

import json
import math
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict

from fedcausal_app.arrays import Arrays
from fedcausal_app.errors import InputError, RunError, one_line

ROLL_CALL = "query.roll_call"
ASK = "query.ask"
TRAIN = "train"
VALIDATE = "evaluate"
TEST = "evaluate.test"

# Flower's own error codes are below 100.
_BAD_INPUT, _SITE_FAILED = 100, 101


@dataclass(frozen=True)
class Parcel:
    """A message's content: JSON and named arrays, so nothing is ever unpickled."""

    info: dict[str, Any]
    arrays: Arrays = field(default_factory=dict)

    def pack(self) -> RecordDict:
        return pack(self.info, FlatArrays.of(self.arrays))

    @classmethod
    def unpack(cls, content: RecordDict) -> Self:
        config = content.config_records["config"]
        flat = FlatArrays(content.array_records["arrays"], str(config["layout"]))
        return cls(json.loads(str(config["info"])), flat.restore())


@dataclass(frozen=True)
class FlatArrays:
    """One array for each dtype, since Flower's transfer time grows with the number of arrays."""

    record: ArrayRecord
    layout: str

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        record = ArrayRecord()
        for dtype in sorted({array.dtype.name for array in arrays.values()}):
            parts = [array.ravel() for array in arrays.values() if array.dtype.name == dtype]
            record[dtype] = Array(np.concatenate(parts))
        layout = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
        return cls(record, json.dumps(layout))

    def restore(self) -> Arrays:
        remaining = {dtype: array.numpy() for dtype, array in self.record.items()}
        arrays = {}
        for name, dtype, shape in json.loads(self.layout):
            values, remaining[dtype] = np.split(remaining[dtype], [math.prod(shape)])
            arrays[name] = values.reshape(shape)
        if any(len(values) for values in remaining.values()):
            raise ValueError("the message holds values that its layout does not name")
        return arrays


def pack(info: dict[str, Any], flat: FlatArrays) -> RecordDict:
    config = ConfigRecord({"info": json.dumps(info), "layout": flat.layout})
    return RecordDict({"arrays": flat.record, "config": config})


def size_in_bytes(messages: Iterable[Message]) -> int:
    contents = [message.content for message in messages if message.has_content()]
    return sum(record.count_bytes() for content in contents for record in content.values())


def pack_error(error: Exception) -> Error:
    if isinstance(error, InputError):
        return Error(_BAD_INPUT, str(error))
    return Error(_SITE_FAILED, "\n".join([one_line(error), *traceback.format_exception(error)]))


def unpack_error(error: Error, sender: str) -> Exception:
    summary, _, details = (error.reason or "no reason given").partition("\n")
    if error.code == _BAD_INPUT:
        return InputError(summary)
    return RunError(f"{sender} failed: {summary}", details)
