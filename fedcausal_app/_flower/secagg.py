"""Flower's SecAgg+, for arrays of our choosing, and over seats instead of nodes.

A site's stages run Flower's mod, and the server's run its workflow. Two parts are replaced. Flower
folds a mask's seed to 32 bits, which a server could try one by one. Its key shares are sound, but
so slow that they were nearly all of a sum's cost.
"""

import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import (
    Code,
    FitIns,
    FitRes,
    Parameters,
    Status,
    bytes_to_ndarray,
    ndarray_to_bytes,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server import LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedcausal_app._flower.grids import ensure_identity
from fedcausal_app._flower.serde import deserialize, serialize
from fedcausal_app.errors import RefusalError

# Peers that differ in either part would get garbage without an error, so both sides name theirs.
SCHEME = "hkdf-sha256/aes-256-ctr/shamir-p521"
_PRIME, _CHUNK, _ELEMENT, _INDEX = 2**521 - 1, 64, 66, 4  # the last three in bytes
_MOD = "flwr.client.mod.secure_aggregation.secaggplus_mod"
_WORKFLOW = "flwr.server.workflow.secure_aggregation.secaggplus_workflow"
FIRST_SEAT = 2  # seats stand for node ids, of which 1 is the SuperLink's
COLLECT, UNMASK = Stage.COLLECT_MASKED_VECTORS, Stage.UNMASK
_FEWEST_ON_A_SIDE = 5
_KEYS_OF_AN_ANSWER = {
    Stage.SETUP: {Key.PUBLIC_KEY_1, Key.PUBLIC_KEY_2},
    Stage.SHARE_KEYS: {Key.DESTINATION_LIST, Key.CIPHERTEXT_LIST},
    Stage.UNMASK: {Key.NODE_ID_LIST, Key.SHARE_LIST},
}

Vectors = list[NDArray[Any]]
# Takes a stage's name and what each seat is sent. Returns each answer and its masked vectors.
RunStage = Callable[[str, dict[int, bytes]], dict[int, tuple[bytes, Vectors]]]


def make_masks(
    seed: bytes, modulus: int, shapes: Sequence[Sequence[int]]
) -> list[NDArray[np.int64]]:
    """Arrays that are uniform below `modulus`, a power of two, from all bits of the seed."""
    key = HKDF(SHA256(), 32, None, b"fedcausal secure sum").derive(seed)
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()  # a key has one use
    streams = ((stream.update(bytes(8 * math.prod(shape))), shape) for shape in shapes)
    return [(np.frombuffer(raw, "<i8") & (modulus - 1)).reshape(shape) for raw, shape in streams]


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
def _replaced_crypto() -> Iterator[None]:
    """Flower's SecAgg+ uses our masks and shares in this block only, so a user's is unchanged."""
    site, server = import_module(_MOD), import_module(_WORKFLOW)
    with (
        patch.multiple(site, pseudo_rand_gen=make_masks, create_shares=split_secret),
        patch.multiple(server, pseudo_rand_gen=make_masks, combine_shares=join_secret),
    ):
        yield


class StageResult(NamedTuple):
    """What one stage gives."""

    answer: bytes  # for the server
    masked: Vectors  # empty at all stages but one
    secrets: bytes  # to keep for the next stage. Empty after the last


def pack_stage(stage: Mapping[str, Any]) -> bytes:
    """A stage's keys and shares, as they travel."""
    return serialize(RecordDict({RECORD_KEY_CONFIGS: ConfigRecord(dict(stage))}))


def unpack_stage(raw: bytes) -> dict[str, Any]:
    """Undo `pack_stage`."""
    return dict(deserialize(raw).config_records[RECORD_KEY_CONFIGS])


def _as_fit_result(vectors: Vectors) -> RecordDict:
    """Vectors of weight 1, in the old form that Flower's secure aggregation still takes."""
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(vectors), 1, {})
    return fitres_to_recorddict(result, keep_input=False)


def answer_stage(
    raw: bytes, seat: int, read_secrets: Callable[[], bytes], make_vectors: Callable[[], Vectors]
) -> StageResult:
    """Answer the server's stage. The two functions are called only at stages that need them."""
    stage = unpack_stage(raw)
    name = stage[Key.STAGE]
    # Flower's mod would follow both of these, and so unmask one site.
    if name == Stage.SETUP and stage[Key.THRESHOLD] <= max(stage[Key.SHARE_NUMBER] / 2, 1):
        raise RefusalError("A secure sum needs a threshold of more than half of its sites.")
    if set(stage.get(Key.ACTIVE_NODE_ID_LIST, ())) & set(stage.get(Key.DEAD_NODE_ID_LIST, ())):
        raise RefusalError("The server calls a site both present and gone.")

    def train(message: Message, context: Context) -> Message:
        return Message(_as_fit_result(make_vectors()), reply_to=message)

    state = deserialize(b"" if name == Stage.SETUP else read_secrets())
    context = Context(ensure_identity(), seat, {}, state, {})
    with _replaced_crypto():
        reply = secaggplus_mod(Message(deserialize(raw), seat, "train"), context, train)
    answer = reply.content.config_records[RECORD_KEY_CONFIGS]
    masked = cast(list[bytes], answer.pop(Key.MASKED_PARAMETERS, []))
    kept = b"" if name == Stage.UNMASK else serialize(context.state)
    return StageResult(pack_stage(answer), list(map(bytes_to_ndarray, masked)), kept)


def _neighbourhood(sites: int, threshold: int) -> tuple[int, int]:
    """Among how many sites, itself included, each shares its keys, and how many must stay.

    The sites stand in a random ring. A gap in it that could cut off some sites, and so expose their
    own sum, leaves the sites in the gap with too few neighbours.
    """
    each_side = max(math.ceil(math.log2(sites)), _FEWEST_ON_A_SIDE)
    return (2 * each_side + 1, each_side + 2) if 2 * each_side + 1 < sites else (sites, threshold)


def check_answer(stage: str, raw: bytes, asked: bytes, seat: int) -> None:
    """Raise `ValueError` for an answer to `asked` that Flower's workflow would fail on."""
    answer = unpack_stage(raw)
    if answer.keys() != _KEYS_OF_AN_ANSWER.get(stage, set()):
        raise ValueError("it is not of this stage")
    if stage == Stage.SHARE_KEYS:
        seats, texts = answer[Key.DESTINATION_LIST], answer[Key.CIPHERTEXT_LIST]
        others = {int(key) for key in unpack_stage(asked).keys() - {Key.STAGE}} - {seat}
        if sorted(seats) != sorted(others) or len(texts) != len(seats):
            raise ValueError("its shares are not one for each neighbour")


def unmasked_mean(
    seats: Sequence[int], threshold: int, base: int, modulus: int, run_stage: RunStage
) -> Vectors:
    """The mean of the seats' vectors of whole numbers within ±base/2. Empty if too few stayed."""
    config = ConfigRecord({constant.Key.CURRENT_ROUND: 1})
    state = RecordDict({constant.MAIN_CONFIGS_RECORD: config})
    state[constant.MAIN_PARAMS_RECORD] = ArrayRecord()
    shares, needed = _neighbourhood(len(seats), threshold)
    workflow = SecAggPlusWorkflow(
        shares if shares < len(seats) else 1.0,  # a float is a share of all
        needed,
        max_weight=1.0,
        clipping_range=base / 2,
        quantization_range=base,
        modulus_range=modulus,
    )
    adapter = _Adapter(seats, threshold, run_stage)
    context = LegacyContext(Context(1, 1, {}, state, {}), strategy=adapter)
    with _replaced_crypto(), patch.object(import_module(_WORKFLOW), "log"):  # a line at each stage
        workflow(cast(Grid, adapter), context)
    return adapter.mean


class _Adapter(FedAvg):
    """The workflow's strategy, which names the seats and keeps the mean, and also its grid."""

    def __init__(self, seats: Sequence[int], threshold: int, run_stage: RunStage) -> None:
        super().__init__()
        self._seats, self._threshold, self._run_stage = seats, threshold, run_stage
        self.mean: Vectors = []

    def configure_fit(self, *_: Any, **__: Any) -> Any:
        nothing = FitIns(Parameters([], ""), {})
        return [(SimpleNamespace(node_id=seat), nothing) for seat in self._seats]

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        self.mean = parameters_to_ndarrays(results[0][1].parameters)
        return None, {}

    def send_and_receive(self, messages: Sequence[Message], timeout: None) -> list[Message]:
        asked = {message.metadata.dst_node_id: message for message in messages}
        stages = {seat: m.content.config_records[RECORD_KEY_CONFIGS] for seat, m in asked.items()}
        name = str(next(iter(stages.values()))[Key.STAGE])
        answers = self._run_stage(name, {seat: pack_stage(stages[seat]) for seat in asked})
        if name == COLLECT and len(answers) < self._threshold:  # Flower counts only neighbours
            return []
        replies = []
        for seat, (answer, masked) in answers.items():
            vectors = {Key.MASKED_PARAMETERS: list(map(ndarray_to_bytes, masked))}
            content = _as_fit_result([])
            content[RECORD_KEY_CONFIGS] = ConfigRecord(unpack_stage(answer) | vectors)
            replies.append(Message(content, reply_to=asked[seat]))
        return replies
