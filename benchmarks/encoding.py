"""Time `predict` against a plain transformers loop, the CPU's matrix product, and other runtimes.

    python benchmarks/encoding.py MODEL IMAGE_FOLDER [onnxruntime] [openvino] [compile] [int8]

MODEL must be on a frozen `hf:` encoder at its own size, with one view and no depths. `int8` is ONNX
Runtime's. ONEDNN_MAX_CPU_ISA=AVX2 and ATEN_CPU_CAPABILITY=avx2 imitate an older CPU. The other
runtimes are given pixels that are already decoded. `pip install --no-deps openvino` gives OpenVINO
without its telemetry.
"""

import sys
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timing import seconds_in_turns
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cosine_similarity
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoImageProcessor, AutoModel

import fedcausal_app
from fedcausal_app.common.hardware import DTYPES, autocast
from fedcausal_app.datasets.listing.user_data import list_images

COUNT, CPU = 16, torch.device("cpu")


class Pooled(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        model = AutoModel.from_pretrained(name)
        self.model = getattr(model, "vision_model", model)

    def forward(self, pixels: Tensor) -> Any:
        return self.model(pixel_values=pixels).pooler_output


def peer(
    name: str, network: Pooled, pixels: Tensor, precision: str, scratch: str
) -> Callable[[], Any]:
    """A call that encodes the pixels in that runtime."""
    threads, file = torch.get_num_threads(), Path(scratch, "encoder.onnx")
    if name == "compile":
        torch._inductor.config.freezing = True
        compiled = torch.autocast("cpu", enabled=precision != "fp32")(torch.compile(network))
        return lambda: compiled(pixels)
    if not file.exists():
        torch.onnx.export(network, (pixels,), file, input_names=["pixels"], verbose=False)
    if name == "openvino":
        import openvino

        hint = "bf16" if precision == "bf16" else "f32"
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
        compiled = openvino.Core().compile_model(file, "CPU", config)
        return lambda: compiled(pixels.numpy())[0]

    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    onnxruntime.disable_telemetry_events()
    if name == "int8":
        quantize_dynamic(file, file := file.with_stem("int8"), ["MatMul"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    return lambda: session.run(None, {"pixels": pixels.numpy()})[0]


@torch.no_grad()
def main(path: str, folder: str, *peers: str) -> None:
    model = fedcausal_app.load(path, "cpu", adapt=False)
    name, precision = model.backbone_name.removeprefix("hf:"), model.network.precision
    rounded = fedcausal_app.load(path, "cpu", adapt=False, precision="int8")
    files = list_images([Path(folder)], model.settings)[0]
    files = list(islice(files, 0, None, max(len(files) // COUNT, 1)))[:COUNT]
    network, processor = Pooled(name).eval(), AutoImageProcessor.from_pretrained(name)

    def read() -> Any:
        images = [Image.open(file).convert("RGB") for file in files]
        return processor(images, return_tensors="pt")["pixel_values"]

    def plain(own: str) -> Any:
        with autocast(CPU, own):
            return network(read())

    def predict(own: Any) -> Any:
        return [one.features for _, one in own.examine(own.read(files))]

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        exact = network.requires_grad_(False)(read())
    left, right = (torch.randn(2048, 2048).to(DTYPES[precision]) for _ in range(2))
    with tempfile.TemporaryDirectory() as scratch:
        ways: dict[str, Callable[[], Any]] = {
            "plain fp32": lambda: plain("fp32"),
            f"plain {precision}": lambda: plain(precision),
            "predict": lambda: predict(model),
            "predict in int8": lambda: predict(rounded),
            **{one: peer(one, network, read(), precision, scratch) for one in peers},
        }
        others = {"product": lambda: left @ right, "decoding": lambda: list(model.read(files))}
        seconds = seconds_in_turns(ways | others, 3)
        limit = counter.get_total_flops() / (2 * 2048**3 / seconds["product"])
        print(
            "| | Images a second | Against the plain loop | Of the product's rate | Least cosine |"
        )
        print("|---|---|---|---|---|")
        for key, way in ways.items():
            found = torch.stack([torch.as_tensor(row).float() for row in way()])
            cosine, own = cosine_similarity(found, exact).min(), seconds[key]
            speed = (
                f"{len(files) / own:.1f} | {seconds['plain fp32'] / own:.2f} | {limit / own:.0%}"
            )
            print(f"| {key} | {speed} | {cosine:.4f} |")
    print(f"Decoding takes {seconds['decoding'] / seconds['predict']:.0%} of predict's time.")


if __name__ == "__main__":
    main(*sys.argv[1:])
