"""The messages of the Open Inference Protocol (KServe's V2) over HTTP."""

import base64
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from fedcausal_app.errors import InputError, one_line, unknown
from fedcausal_app.inference.inputs import ImageSource, Upload
from fedcausal_app.inference.model import Model, Prediction

HEADER_LENGTH = "inference-header-content-length"  # where binary data follows the JSON
MOST_IMAGES, MOST_IN_A_CASE = 64, 2000
_LENGTH = struct.Struct("<I")  # before each BYTES element


class _Input(BaseModel):
    name: str
    datatype: Literal["BYTES", "UINT8"]
    shape: list[Annotated[int, Field(ge=1)]] = Field(min_length=1, max_length=4)
    data: Any = None


class _Output(BaseModel):
    name: str
    parameters: dict[str, Any] = {}


class InferRequest(BaseModel):
    """A request to `/v2/models/NAME/infer`."""

    id: str = ""
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    outputs: list[_Output] = []
    parameters: dict[str, Any] = {}


def _outputs_of(model: Model) -> dict[str, tuple[str, list[int]]]:
    """Each output's datatype, and its shape for one image or case."""
    by_class = [len(model.classes)]
    outputs: dict[str, tuple[str, list[int]]] = {"label": ("BYTES", []), "confidence": ("FP32", [])}
    if model.task.is_multi_label:
        del outputs["confidence"]
    outputs["probabilities"] = "FP32", by_class
    if model.task.has_cases:
        outputs["attention"] = "FP32", [-1]
    if model.calibration.familiar:
        outputs["unfamiliar"] = "BOOL", []
    return outputs | ({"set": ("BOOL", by_class)} if model.gives_sets else {})


def metadata(model: Model, name: str) -> dict[str, Any]:
    """The answer to `/v2/models/NAME`."""
    return {
        "name": name,
        "versions": ["1"],
        "platform": "fedcausal",
        "inputs": [{"name": "images", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": key, "datatype": kind, "shape": [-1, *shape]}
            for key, (kind, shape) in _outputs_of(model).items()
        ],
        "parameters": {"classes": model.classes},
    }


def read_request(
    body: bytes, length: str | None, model: Model
) -> tuple[InferRequest, list[ImageSource]]:
    """The request and its images. `length` is that of the JSON, if binary data follows it."""
    try:
        end = len(body) if length is None else int(length)
        request = InferRequest.model_validate_json(body[:end])
        most = MOST_IN_A_CASE if model.task.has_cases else MOST_IMAGES
        images = list(_images_in(request.inputs[0], body[end:], most))
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}"
        raise InputError(f"This is no inference request with one input ({reason}).") from None
    except InputError:
        raise
    except (OverflowError, TypeError, ValueError, struct.error) as error:
        raise InputError(
            f"The input's data does not fit its shape and datatype ({one_line(error)[:100]}). "
            "Send files as BYTES, in base64 or binary, or pixels as UINT8 [n, height, width, 3]."
        ) from None
    for output in request.outputs:
        if output.name not in _outputs_of(model):
            raise unknown("output", output.name, _outputs_of(model))
    return request, images


def _images_in(tensor: _Input, binary: bytes, most: int) -> Iterator[ImageSource]:
    is_files = tensor.datatype == "BYTES"
    count = math.prod(tensor.shape if is_files else tensor.shape[:-3])
    if count > most:
        raise InputError(f"A request may hold {most:,} images. Send fewer at once.")
    if not is_files:
        if not binary and np.array(tensor.data).dtype.kind != "i":
            raise ValueError("the values are not whole numbers")
        pixels = np.frombuffer(binary, np.uint8) if binary else np.array(tensor.data, np.uint8)
        *_, height, width, channels = tensor.shape
        if channels != 3:
            raise ValueError("the last axis is not red, green and blue")
        yield from map(Image.fromarray, pixels.reshape(count, height, width, channels))
    elif binary:
        start = 0
        for _ in range(count):
            (size,), start = _LENGTH.unpack_from(binary, start), start + _LENGTH.size
            yield Upload(binary[start : (start := start + size)])
    else:
        texts = np.array(tensor.data, object).reshape(count)
        yield from (Upload(base64.b64decode(text)) for text in texts)


def response(
    model: Model, name: str, request: InferRequest, predictions: Sequence[Prediction]
) -> dict[str, Any]:
    """The answer to a request, with the outputs that it names, or else with all."""

    def values(prediction: Prediction, key: str) -> list[Any]:
        if key == "set":
            return [label in (prediction.set or ()) for label in model.classes]
        if key == "attention" and prediction.attention:
            return list(prediction.attention.weights.tolist())
        value = getattr(prediction, key)
        return list(value.tolist()) if key == "probabilities" else [value]

    known = _outputs_of(model)
    outputs = []
    for key in [output.name for output in request.outputs] or known:
        kind, shape = known[key]
        data = [value for answer in predictions for value in values(answer, key)]
        shape = [len(predictions), *(len(data) if size < 0 else size for size in shape)]
        outputs.append({"name": key, "datatype": kind, "shape": shape, "data": data})
    return {"model_name": name, "model_version": "1", "id": request.id, "outputs": outputs}


def take_binary_outputs(request: InferRequest, answer: dict[str, Any]) -> bytes:
    """Move out of `answer` the data that is asked for in binary, and return it."""
    wanted = {output.name: output.parameters.get("binary_data") for output in request.outputs}
    parts = []
    for output in answer["outputs"]:
        own = wanted.get(output["name"])
        if not (request.parameters.get("binary_data_output") if own is None else own):
            continue
        data = output.pop("data")
        if output["datatype"] == "BYTES":
            parts.append(b"".join(_LENGTH.pack(len(raw)) + raw for raw in map(str.encode, data)))
        else:
            parts.append(np.array(data, "<f4" if output["datatype"] == "FP32" else bool).tobytes())
        output["parameters"] = {"binary_data_size": len(parts[-1])}
    return b"".join(parts)
