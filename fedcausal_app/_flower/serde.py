"""Flower's records as bytes."""

import io
from typing import Any

import numpy as np
from flwr.app import Array, RecordDict
from flwr.common.constant import SType
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto import recorddict_pb2
from numpy.typing import NDArray


def serialize(content: RecordDict) -> bytes:
    """The records as Flower sends them, which is protobuf."""
    return bytes(recorddict_to_proto(content).SerializeToString())


def deserialize(raw: bytes) -> RecordDict:
    """Undo `serialize`. No bytes give no records."""
    return recorddict_from_proto(recorddict_pb2.RecordDict.FromString(raw))


def concatenated(parts: list[NDArray[Any]], dtype: str) -> Array:
    """What `Array(np.concatenate(parts))` gives, with one copy in place of three."""
    shape, header = (sum(map(len, parts)),), io.BytesIO()
    described = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, described)
    buffers = (part.astype(dtype, copy=False).data for part in parts)
    return Array(dtype, shape, SType.NUMPY, b"".join([header.getvalue(), *buffers]))
