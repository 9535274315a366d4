"""Divide this machine's cores and GPUs among Ray's workers."""

import math
import os
from dataclasses import dataclass

import torch

# Each worker holds its own torch and model, so more of them cost memory and soon gain nothing.
MOST_WORKERS = 16
MOST_WORKERS_PER_GPU = 4
_WORKER_BYTES = 5 * 2**30  # of a GPU. An estimate for tuning DINOv2-base, never measured on a card


@dataclass(frozen=True)
class Resources:
    """How many Ray workers to start, and what each of them gets."""

    workers: int
    threads: int  # of each worker
    gpu_share: float  # of each worker


def visible_gpus(device: torch.device) -> list[str]:
    """Return the GPUs that `device` allows, as `CUDA_VISIBLE_DEVICES` names them."""
    if device.type != "cuda":
        return []
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:count] if listed else [str(index) for index in range(count)]
    return names if device.index is None else [names[device.index]]


def divide(
    sites: int, cores: int, gpus: int, threads: int | None, free: int | None = None
) -> Resources:
    """Share the cores and GPUs among at most `sites` workers, with `threads` each if given.

    `free` is each GPU's free memory in bytes, where it is known.
    """
    room = MOST_WORKERS_PER_GPU if free is None else max(free // _WORKER_BYTES, 1)
    limit = gpus * min(room, MOST_WORKERS_PER_GPU) if gpus else MOST_WORKERS
    workers = max(1, min(sites, cores // (threads or 1), limit))
    share = math.floor(100 / math.ceil(workers / gpus)) / 100 if gpus else 0.0
    available = max(1, cores // workers)
    omp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if omp.isdecimal() and int(omp):
        available = min(available, int(omp))
    return Resources(workers, threads or available, share)
