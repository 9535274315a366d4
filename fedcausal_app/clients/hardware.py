"""Choose a site's device and precision, and its threads."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from fedcausal_app.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
GPU_FLAG = '--federation-config "client-resources-num-gpus=0.5"'


def choose_device(name: str = "auto") -> torch.device:
    available = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        return torch.device(next(kind for kind, count in available.items() if count))
    kind, _, index = name.partition(":")
    if not (index or "0").isdigit() or int(index or 0) >= available.get(kind, 0):
        found = ", ".join(f"{count} {kind}" for kind, count in available.items() if count)
        fix = "Set 'device' to 'auto'."
        if kind == "cuda" and os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray hid them
            fix += f" With `flwr run`, give the sites a GPU by adding {GPU_FLAG}"
        raise InputError(f"Device {name!r} is not available (found: {found}). {fix}")
    return torch.device(name)


def choose_precision(name: str, device: torch.device, is_heavy: bool = False) -> str:
    """On a CPU, only a heavy network gains more from bfloat16 than the conversions cost."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and is_heavy and has_native_bf16() else "fp32"


def has_native_bf16() -> bool:
    """Without these instructions, bfloat16 is slower than float32."""
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return torch.backends.mkldnn.is_available() and any(
        getattr(torch.cpu, check, lambda: False)() for check in checks
    )


def room_for_data(device: torch.device) -> int:
    """Bytes of images that one worker may keep on a GPU, which it shares with up to three more."""
    return torch.cuda.mem_get_info(device)[1] // 16 if device.type == "cuda" else 0


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with _blas().limit(limits=threads):  # NumPy's own threads would fight other workers'
            yield
    finally:
        torch.set_num_threads(before)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    mixed = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if mixed else None, mixed)
