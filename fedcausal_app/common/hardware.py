"""Choose a site's device and precision, and limit its CPU threads."""

import os
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from fedcausal_app.common.events import warn_once
from fedcausal_app.errors import InputError, one_line

# Of the activations. In int8, only a linear layer's own product has whole numbers.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES["int8"] = torch.float32
GPU_FLAG = '--federation-config "client-resources-num-gpus=0.5"'


def choose_device(name: str = "auto") -> torch.device:
    """The device called `name`, or for `auto` the first that works of CUDA, MPS and the CPU."""
    available = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        if fault := gpu_fault():
            warn_once(f"{fault} The CPU does the work instead.")
            available["cuda"] = 0
        return torch.device(next(kind for kind, count in available.items() if count))
    kind, _, index = name.partition(":")
    if not (index or "0").isdigit() or int(index or 0) >= available.get(kind, 0):
        present = ", ".join(f"{count} {kind}" for kind, count in available.items() if count)
        fix = "Set 'device' to 'auto'."
        if kind == "cuda" and os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray hid them
            fix += f" With `flwr run`, give the sites a GPU by adding {GPU_FLAG}"
        if kind == "cuda" and not available["cuda"] and (fault := gpu_fault()):
            fix = fault
        raise InputError(f"Device {name!r} is not available (found: {present}). {fix}")
    if kind == "cuda" and (fault := gpu_fault(name)):
        raise InputError(fault)
    return torch.device(name)


def gpu_fault(device: str = "cuda") -> str | None:
    """Why PyTorch cannot use this machine's NVIDIA GPU. `None` if it can, or if there is none."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not torch.cuda.is_available() and (is_hidden or not _has_nvidia_gpu()):
        return None
    try:
        _try_gpu(device)
    except (AssertionError, RuntimeError) as error:  # a build without CUDA asserts
        reason = one_line(error)[:200]
        if "out of memory" in reason or "busy or unavailable" in reason:
            return (
                f"This machine's GPU is full or in use ({reason}). `nvidia-smi` shows what holds "
                "it. Wait for that, or pick another card with device=cuda:N."
            )
        return (
            f"PyTorch {torch.__version__} cannot compute on this machine's GPU ({reason}). Install "
            "a build for its driver and its generation, from https://pytorch.org/get-started."
        )
    return None


@cache
def _has_nvidia_gpu() -> bool:
    """Ask `nvidia-smi`, which finds a GPU even where PyTorch does not."""
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"GPU " in listed.stdout


def _try_gpu(device: str) -> None:
    """A card that is too old for this build is found, and fails only at its first operation."""
    with warnings.catch_warnings(action="ignore"):
        (torch.ones(2, device=device) + 1).sum().item()


@contextmanager
def repeatable(is_wanted: bool) -> Iterator[None]:
    """If wanted, let PyTorch use only deterministic algorithms within the block."""
    if not is_wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # as cuBLAS requires for this
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def choose_precision(name: str, device: torch.device, is_heavy: bool = False) -> str:
    """Resolve the precision `auto` to `fp32`, `bf16` or `fp16` for a device.

    On a CPU, only a heavy network gains more from bfloat16 than the conversions cost.
    """
    if name == "int8" and not is_quick_in(name, device):
        raise InputError("precision=int8 needs an x86 CPU with AVX2. Unset it, or set device=cpu.")
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and is_heavy and has_native_bf16() else "fp32"


def is_quick_in(precision: str, device: torch.device) -> bool:
    """Whether the device has instructions for this precision."""
    if precision == "int8":
        return device.type == "cpu" and has_onednn()
    if device.type == "cpu":
        return precision == "fp32" or (precision == "bf16" and has_native_bf16())
    return precision != "bf16" or choose_precision("auto", device) == "bf16"


def has_native_bf16() -> bool:
    """Whether the CPU has bfloat16 instructions, without which it is slower than float32."""
    return has_onednn() and (torch.cpu._is_avx512_bf16_supported() or has_amx())


def has_onednn() -> bool:
    """Whether oneDNN's kernels for x86 run here."""
    return torch.cpu._is_avx2_supported() and torch.backends.mkldnn.is_available()


def has_amx() -> bool:
    """Whether the CPU has Intel's matrix unit."""
    return torch.cpu._is_amx_tile_supported()


def room_for_data(device: torch.device) -> int:
    """Bytes of images that one worker may keep on a GPU, which it shares with up to three more."""
    return torch.cuda.mem_get_info(device)[1] // 16 if device.type == "cuda" else 0


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Limit PyTorch's and NumPy's CPU threads within the block. `None` changes nothing."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with _blas().limit(limits=threads):  # NumPy's own threads would fight other workers'
            yield
    finally:
        torch.set_num_threads(before)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """`torch.autocast` at the given precision. It is off for `fp32` and `int8`."""
    mixed = DTYPES[precision] != torch.float32
    if device.type == "cuda" and not mixed:  # TF32 would round convolutions to ten bits
        torch.backends.cudnn.allow_tf32 = False
    return torch.autocast(device.type, DTYPES[precision] if mixed else None, mixed)
