"""Random streams that depend on what they are for, never on what ran before them."""

import hashlib
import json

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed for one purpose, such as (site, round, "batches")."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def derive_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    """A NumPy generator for one purpose, seeded by `derive_seed`."""
    return np.random.default_rng(derive_seed(seed, *purpose))
