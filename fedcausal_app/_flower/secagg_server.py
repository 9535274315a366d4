"""The server's stages of SecAgg+, by Flower's own workflow, over seats instead of nodes."""

import logging
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import FitIns, Parameters, ndarray_to_bytes, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.server import LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.serverapp import Grid

from fedcausal_app._flower import secagg_crypto
from fedcausal_app._flower.secagg_site import Vectors, as_fit_result, pack_stage, unpack_stage

FIRST_SEAT = 2  # seats stand for node ids, of which 1 is the SuperLink's
COLLECT, UNMASK = Stage.COLLECT_MASKED_VECTORS, Stage.UNMASK
_FEWEST_ON_A_SIDE = 5
_KEYS_OF_AN_ANSWER = {
    Stage.SETUP: {Key.PUBLIC_KEY_1, Key.PUBLIC_KEY_2},
    Stage.SHARE_KEYS: {Key.DESTINATION_LIST, Key.CIPHERTEXT_LIST},
    Stage.UNMASK: {Key.NODE_ID_LIST, Key.SHARE_LIST},
}

# Takes a stage's name and what each seat is sent. Returns each answer and its masked vectors.
RunStage = Callable[[str, dict[int, bytes]], dict[int, tuple[bytes, Vectors]]]


def sharing(sites: int, threshold: int) -> tuple[int, int]:
    """Among how many sites, itself included, each shares its keys, and how many must stay.

    The sites stand in a random ring. A gap in it that could cut off some sites, and so expose their
    own sum, leaves the sites in the gap with too few neighbours.
    """
    each_side = max(math.ceil(math.log2(sites)), _FEWEST_ON_A_SIDE)
    return (2 * each_side + 1, each_side + 2) if 2 * each_side + 1 < sites else (sites, threshold)


def check_answer(stage: str, raw: bytes, asked: bytes, seat: int) -> None:
    """Raise `ValueError` for an answer to `asked` that Flower's workflow would stumble over."""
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
    shares, needed = sharing(len(seats), threshold)
    workflow = SecAggPlusWorkflow(
        shares if shares < len(seats) else 1.0,  # a float is a share of all
        needed,
        max_weight=1.0,
        clipping_range=base / 2,
        quantization_range=base,
        modulus_range=modulus,
    )
    adapter = _Adapter(seats, threshold, run_stage)
    logging.getLogger("flwr").addFilter(_is_not_workflows)
    try:
        context = LegacyContext(Context(1, 1, {}, state, {}), strategy=adapter)
        with secagg_crypto.replaced():
            workflow(cast(Grid, adapter), context)
    finally:
        logging.getLogger("flwr").removeFilter(_is_not_workflows)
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
        answers = self._run_stage(name, {seat: pack_stage(one) for seat, one in stages.items()})
        if name == COLLECT and len(answers) < self._threshold:  # Flower counts only neighbours
            return []
        replies = []
        for seat, (answer, masked) in answers.items():
            vectors = {Key.MASKED_PARAMETERS: list(map(ndarray_to_bytes, masked))}
            content = as_fit_result([])
            content[RECORD_KEY_CONFIGS] = ConfigRecord(unpack_stage(answer) | vectors)
            replies.append(Message(content, reply_to=asked[seat]))
        return replies


def _is_not_workflows(record: logging.LogRecord) -> bool:
    return "secaggplus" not in record.filename
