"""A model as one ONNX file, which needs neither torch nor this package."""

import json
import logging
import os
import shutil
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcausal_app.common.events import tell
from fedcausal_app.errors import InputError, RunError, one_line
from fedcausal_app.inference.model import Model
from fedcausal_app.models import reads_feature_files
from fedcausal_app.models.attention import CaseBackbone
from fedcausal_app.models.resize import FILTERS, crop_and_resize
from fedcausal_app.stored.files import FORMAT, atomic, check_not_input

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_MOST_BYTES = 1.9e9  # Protocol Buffers end at 2 GiB
_TOLERANCE = 1e-3  # on noise, which is harder than real images
_INPUT = "Bytes of RGB images as (batch, height, width, 3), upright and of any size."
_CASE = " The batch is one case, and gets one answer."
_FEATURES = "One case's features, in float32 as (tile, feature)."


class _Pipeline(nn.Module):
    """All of a prediction as one module: resizing, the network and the calibration."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self._model = model.network, model

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        model, calibration = self._model, self._model.calibration
        inputs = images
        if not reads_feature_files(model.spec.backbone):
            inputs = crop_and_resize(images, model.preprocessing).contiguous() / 255
        attention = {}
        if isinstance(backbone := self.network.backbone, CaseBackbone):
            features = backbone.network(inputs)
            attention["attention"] = backbone.scores(features).softmax(dim=0)
            inputs = (attention["attention"] @ features)[None, None]
        logits, features = self.network.predict(inputs, model.views)
        logs = calibration.of_logits(logits)
        outputs = {"probabilities": logs.exp(), **attention}
        if calibration.familiar:
            outputs["unfamiliar"] = calibration.is_unfamiliar(features)
        # Under a threshold, the label need not be the likeliest class.
        if model.site or model.task.is_multi_label:
            outputs["label"] = model.decision.labels(logs)
        if model.gives_sets:
            outputs["set"] = model.decision.sets(logs)
        return outputs


def export_onnx(
    path: str | os.PathLike[str], out: Path, backbone: str | None, trust_code: bool
) -> None:
    """Write the model at `path` to `out`, after checking that ONNX Runtime agrees with it."""
    if not all(map(find_spec, _PACKAGES)):
        raise InputError(f"Exporting needs more packages. Run: pip install {' '.join(_PACKAGES)}")
    model = Model(
        path, "cpu", adapt=False, backbone=backbone, trust_code=trust_code, precision="fp32"
    )
    check_not_input(out, model.own_files())
    for text in model.skipped:
        tell("warning", text)
    if (kind := model.preprocessing.interpolation) not in FILTERS:
        raise InputError(
            f"This model resizes by {kind}. Only {', '.join(FILTERS)} can be exported."
        )
    try:
        proto = _convert(model)
    except Exception as error:  # the exporter raises many kinds
        raise RunError(f"This model cannot be exported ({one_line(error)[:300]}).") from error
    for node in proto.graph.node:  # the exporter's notes name files of this machine
        del node.metadata_props[:]
    is_features = reads_feature_files(model.spec.backbone)
    of_images = _INPUT + _CASE if model.task.has_cases else _INPUT
    proto.doc_string = _FEATURES if is_features else of_images
    described = {
        "format": FORMAT,
        "task": model.task.name,
        "classes": model.classes,
        **({"thresholds": model.thresholds} if model.thresholds else {}),
        "skipped": model.skipped,
        **({"site": model.site.summary.model_dump()} if model.site else {}),
        "windows": model.reader.windows,  # the caller applies one to deep images
        "preprocessing": asdict(model.preprocessing),
    }
    for key, value in described.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    _write(proto, model, out)


def _write(proto: Any, model: Model, out: Path) -> None:
    """A model that is too large for one file has its weights beside it, in `NAME.data`."""
    import onnx

    is_large = sum(value.nbytes for value in model.network.state_dict().values()) > _MOST_BYTES
    weights = out.with_name(f"{out.name}.data")
    if is_large and weights.exists() and not out.exists():
        raise InputError(f"{weights} exists, and would be replaced. Give another --out.")
    with atomic(out) as scratch, TemporaryDirectory(dir=scratch.parent, prefix=".") as folder:
        whole = Path(folder, "model.onnx")
        onnx.save_model(proto, whole, save_as_external_data=is_large, location=weights.name)
        _check(whole, model)
        if is_large:
            whole.with_name(weights.name).chmod(0o600)
            whole.with_name(weights.name).replace(weights)
            tell("note", f"The weights are in {weights}. Keep both files together.")
        shutil.copyfile(whole, scratch)


def _noise(model: Model, count: int, height: int, width: int) -> Any:
    rng = np.random.default_rng(0)
    if reads_feature_files(model.spec.backbone):
        return rng.standard_normal((count, model.network.backbone.width), np.float32)
    return rng.integers(0, 256, (count, height, width, 3), np.uint8)


def _convert(model: Model) -> Any:
    pipeline = _Pipeline(model).eval()
    sample = torch.from_numpy(_noise(model, 2, 37, 41))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)
        outputs = pipeline(sample)  # also caches constants, which must not happen while tracing
        program = torch.onnx.export(
            pipeline,
            (sample,),
            input_names=["images"],
            output_names=list(outputs),
            dynamic_shapes=(dict(enumerate(["batch", "height", "width"][: sample.ndim - 1])),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _check(file: Path, model: Model) -> None:
    """Compare the export with the model, on a batch whose shape differs from the traced one."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    images = _noise(model, 3, 50, 45)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    if reads_feature_files(model.spec.backbone):
        logs = model.network.log_probabilities([images[None]], model.views)
        expected = model.calibration.soften(torch.from_numpy(logs)).exp().numpy()
    else:
        expected = np.array([prediction.probabilities for prediction in model.predict(images)])
    if not (gap := np.abs(session.run(None, {"images": images})[0] - expected).max()) < _TOLERANCE:
        raise RunError(
            f"The exported model differs from the original by {gap:.2g}. Nothing was written."
        )
