"""What travels between the server and a site, and how it is put into Flower's records."""

import io
import json
import math
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import SType
from flwr.common.serde import recorddict_to_proto
from numpy.typing import NDArray

from fedcausal_app.arrays import Arrays
from fedcausal_app.errors import InputError, RunError, one_line

ROLL_CALL = "query.roll_call"
ASK = "query.ask"
TRAIN = "train"
VALIDATE = "evaluate"
TEST = "evaluate.test"
INITIAL = "query.initial"
COUNT = "query.count"
ANALYSE = "evaluate.analyse"
SECURE = "train.secure"  # one stage of a secure sum
KINDS = (ROLL_CALL, ASK, TRAIN, VALIDATE, TEST, INITIAL, COUNT, ANALYSE, SECURE)
SUMMED = (ASK, TRAIN, VALIDATE, COUNT, ANALYSE)  # what sources tell of their images

# Flower's own error codes are below 100.
BAD_INPUT, SITE_FAILED, MACHINE_FAILED = 100, 101, 102
_NO_MEMORY = re.compile(r"OutOfMemoryError|out of memory|can't allocate memory")  # torch's


@dataclass(frozen=True)
class Parcel:
    """A message's content: JSON and named arrays, so nothing is ever unpickled."""

    info: dict[str, Any]
    arrays: Arrays = field(default_factory=dict)
    stage: ConfigRecord | None = None  # Flower's keys and shares, in a secure sum

    def pack(self) -> RecordDict:
        content = pack(self.info, FlatArrays.of(self.arrays))
        if self.stage is not None:
            content["stage"] = self.stage
        return content

    @classmethod
    def unpack(cls, content: RecordDict) -> Self:
        config = content.config_records["config"]
        flat = FlatArrays(content.array_records["arrays"], str(config["layout"]))
        info = {**json.loads(str(config["info"]))}
        return cls(info, flat.restore(), content.config_records.get("stage"))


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
            record[dtype] = _joined(parts, dtype)
        layout = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
        return cls(record, json.dumps(layout))

    def restore(self) -> Arrays:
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


def _joined(parts: list[NDArray[Any]], dtype: str) -> Array:
    """What `Array(np.concatenate(parts))` gives, with one copy in place of three."""
    shape, header = (sum(map(len, parts)),), io.BytesIO()
    described = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, described)
    content = b"".join(
        [header.getvalue(), *(part.astype(dtype, copy=False).data for part in parts)]
    )
    return Array(dtype, shape, SType.NUMPY, content)


def pack(info: dict[str, Any], flat: FlatArrays) -> RecordDict:
    config = ConfigRecord({"info": json.dumps(info), "layout": flat.layout})
    return RecordDict({"arrays": flat.record, "config": config})


def to_record(arrays: Arrays) -> ArrayRecord:
    """One array for each tensor, as Flower's users expect."""
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    return {name: array.numpy() for name, array in record.items()}


def size_in_bytes(messages: Iterable[Message]) -> int:
    contents = [message.content for message in messages if message.has_content()]
    # Flower's own count fails on the empty lists that a stage may hold.
    stages = [RecordDict({"": one["stage"]}) for one in contents if "stage" in one]
    others = [record for one in contents for name, record in one.items() if name != "stage"]
    sizes = [recorddict_to_proto(stage).ByteSize() for stage in stages]
    return sum(sizes) + sum(record.count_bytes() for record in others)


def pack_error(error: Exception) -> Error:
    if isinstance(error, InputError):
        return Error(BAD_INPUT, str(error))
    summary = one_line(error)
    is_memory = isinstance(error, MemoryError) or bool(_NO_MEMORY.search(summary))
    if is_memory:
        summary = "it ran out of memory. Set a lower 'micro-batch'."
    is_machine = is_memory or (isinstance(error, OSError) and error.errno is not None)
    reason = "\n".join([summary, *traceback.format_exception(error)])
    return Error(MACHINE_FAILED if is_machine else SITE_FAILED, reason)


def unpack_error(error: Error, sender: str) -> Exception:
    summary, _, details = (error.reason or "no reason given").partition("\n")
    if error.code == BAD_INPUT:
        return InputError(summary)
    return RunError(f"{sender} failed: {summary}", details)
