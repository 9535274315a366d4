"""Two replacements within Flower's SecAgg+: the stream that makes masks, and the key shares.

Flower folds a mask's seed to 32 bits, which a server could try one by one. Its shares are sound,
but so slow that they were nearly all of a sum's cost.
"""

import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

# Peers that differ in either part would get garbage without an error, so both sides name theirs.
SCHEME = "hkdf-sha256/aes-256-ctr/shamir-p521"
_PRIME, _CHUNK, _ELEMENT, _INDEX = 2**521 - 1, 64, 66, 4  # the last three in bytes


def make_masks(
    seed: bytes, modulus: int, shapes: Sequence[Sequence[int]]
) -> list[NDArray[np.int64]]:
    """Arrays that are uniform below `modulus`, a power of two, from all bits of the seed."""
    key = HKDF(SHA256(), 32, None, b"fedcausal secure sum").derive(seed)
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()  # a key has one use
    words = (np.frombuffer(stream.update(bytes(8 * math.prod(one))), "<i8") for one in shapes)
    return [(one & (modulus - 1)).reshape(shape) for one, shape in zip(words, shapes, strict=True)]


def split_secret(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """Shamir's shares: any `threshold` of them give the secret, and fewer say nothing of it."""
    shares = [x.to_bytes(_INDEX) for x in range(1, count + 1)]
    for start in range(0, len(secret), _CHUNK):
        marked = int.from_bytes(b"\1" + secret[start : start + _CHUNK])  # keeps leading zeros
        coefficients = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), marked]
        for x in range(1, count + 1):
            y = 0
            for coefficient in coefficients:
                y = (y * x + coefficient) % _PRIME
            shares[x - 1] += y.to_bytes(_ELEMENT)
    return shares


def join_secret(shares: Sequence[bytes]) -> bytes:
    """Undo `split_secret`, by Lagrange's interpolation at zero."""
    xs = [int.from_bytes(share[:_INDEX]) for share in shares]
    weights = [
        math.prod(xs) // x * pow(math.prod(other - x for other in xs if other != x), -1, _PRIME)
        for x in xs
    ]
    secret = b""
    for start in range(_INDEX, len(shares[0]), _ELEMENT):
        ys = (int.from_bytes(share[start : start + _ELEMENT]) for share in shares)
        marked = sum(weight * y for weight, y in zip(weights, ys, strict=True)) % _PRIME
        raw = marked.to_bytes(_ELEMENT).lstrip(b"\0")
        if raw[:1] != b"\1":
            raise ValueError("its shares do not fit together")
        secret += raw[1:]
    return secret


@contextmanager
def replaced() -> Iterator[None]:
    """Within the block, Flower's SecAgg+ uses these. Outside it, a user's own is left as it was."""
    site = import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
    server = import_module("flwr.server.workflow.secure_aggregation.secaggplus_workflow")
    with (
        patch.multiple(site, pseudo_rand_gen=make_masks, create_shares=split_secret),
        patch.multiple(server, pseudo_rand_gen=make_masks, combine_shares=join_secret),
    ):
        yield
