"""A site's stages of SecAgg+, by Flower's own mod, for arrays of our choosing."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, bytes_to_ndarray, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from numpy.typing import NDArray

from fedcausal_app._flower import secagg_crypto
from fedcausal_app._flower.grids import ensure_identity
from fedcausal_app._flower.serde import deserialize, serialize
from fedcausal_app.errors import RefusalError

Vectors = list[NDArray[Any]]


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


def as_fit_result(vectors: Vectors) -> RecordDict:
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
        return Message(as_fit_result(make_vectors()), reply_to=message)

    secrets = deserialize(b"" if name == Stage.SETUP else read_secrets())
    context = Context(ensure_identity(), seat, {}, secrets, {})
    with secagg_crypto.replaced():
        reply = secaggplus_mod(Message(deserialize(raw), seat, "train"), context, train)
    answer = reply.content.config_records[RECORD_KEY_CONFIGS]
    masked = cast(list[bytes], answer.pop(Key.MASKED_PARAMETERS, []))
    kept = b"" if name == Stage.UNMASK else serialize(context.state)
    return StageResult(pack_stage(answer), list(map(bytes_to_ndarray, masked)), kept)
