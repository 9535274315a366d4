"""A site's half of a secure sum: Flower's SecAgg+ mod, given our numbers as whole digits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, bytes_to_ndarray, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto

from fedcausal_app._flower.grids import ensure_identity
from fedcausal_app.arrays import Arrays
from fedcausal_app.errors import RefusalError
from fedcausal_app.privacy.fixed_point import FINE, WIDE, to_bytes
from fedcausal_app.storage import atomic
from fedcausal_app.wire import Parcel

# What is sent openly, and the summands in the fine and in the wide format.
Contribution = tuple[dict[str, Any], Arrays, Arrays]


def take_part(request: Parcel, contribute: Callable[[], Contribution], folder: Path) -> Parcel:
    """Answer one stage. Its keys wait in `folder`, since the next may reach another process."""
    assert request.stage is not None
    stage, path, info = request.stage[Key.STAGE], folder / "secure-sum", dict[str, Any]()
    _check(request.stage)

    def work(message: Message, context: Context) -> Message:
        public, fine, wide = contribute()
        layouts = [[[name, one.shape] for name, one in part.items()] for part in (fine, wide)]
        info.update(public, layouts=layouts)
        digits = ndarrays_to_parameters([FINE.encode(fine), WIDE.encode(wide)])
        content = fitres_to_recorddict(FitRes(Status(Code.OK, ""), digits, 1, {}), False)
        return Message(content, reply_to=message)

    kept = b"" if stage == Stage.SETUP else path.read_bytes()
    state, seat = recorddict_from_proto(RecordDictProto.FromString(kept)), request.info["seat"]
    context = Context(ensure_identity(), seat, {}, state, {})
    message = Message(
        RecordDict({RECORD_KEY_CONFIGS: ConfigRecord(dict(request.stage))}), seat, "train"
    )
    answer = secaggplus_mod(message, context, work).content.config_records[RECORD_KEY_CONFIGS]
    if stage == Stage.UNMASK:
        path.unlink()  # so that it can never give both kinds of share
    else:
        with atomic(path, sole_writer=True, durable=False) as scratch:
            scratch.touch(0o600)
            scratch.write_bytes(recorddict_to_proto(context.state).SerializeToString())

    # As arrays, which Flower sends in pieces, and without the bytes that are always zero.
    masked = map(bytes_to_ndarray, cast(list[bytes], answer.pop(Key.MASKED_PARAMETERS, [])))
    arrays = {str(index): to_bytes(one, request.info["width"]) for index, one in enumerate(masked)}
    return Parcel(info, arrays, answer)


def _check(stage: Any) -> None:
    """Flower's mod would follow both of these, and so unmask one site."""
    if stage[Key.STAGE] == Stage.SETUP and stage[Key.THRESHOLD] <= max(
        stage[Key.SHARE_NUMBER] / 2, 1
    ):
        raise RefusalError("A secure sum needs a threshold of more than half of its sites.")
    if set(stage.get(Key.ACTIVE_NODE_ID_LIST, ())) & set(stage.get(Key.DEAD_NODE_ID_LIST, ())):
        raise RefusalError("The server calls a site both present and gone.")
