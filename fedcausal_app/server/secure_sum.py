"""The server's half of a secure sum: Flower's SecAgg+ workflow, run over sites instead of nodes."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.common import Code, FitIns, FitRes, Parameters, Status, ndarray_to_bytes
from flwr.common import parameters_to_ndarrays as to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server import LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey
from flwr.serverapp import Grid

from fedcausal_app import wire
from fedcausal_app.arrays import join, select
from fedcausal_app.errors import one_line
from fedcausal_app.privacy.fixed_point import BASE, FINE, WIDE, bytes_of_a_digit, from_bytes
from fedcausal_app.privacy.summands import mean_reply
from fedcausal_app.server import checks
from fedcausal_app.wire import FlatArrays, Parcel

Send = Callable[[Sequence[Message]], list[Message]]
_NOTHING = Parameters([], "")
_FIRST_SEAT = 2


class _EarlyDropOutError(Exception):
    """Flower cannot unmask after a site has left before sharing its keys, so the sum restarts."""


class _Seats(FedAvg):
    """Tells Flower's workflow who takes part, and keeps what it has unmasked."""

    def __init__(self, seats: Iterable[int]) -> None:
        super().__init__()
        self._seats, self.mean = list(seats), _NOTHING

    def configure_fit(self, *_: Any, **__: Any) -> Any:
        return [(SimpleNamespace(node_id=seat), FitIns(_NOTHING, {})) for seat in self._seats]

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        self.mean = results[0][1].parameters
        return None, {}


class SecureSum:
    """Turns plain requests into replies that all hold the mean. Sites have seats, not nodes."""

    def __init__(self, requests: Sequence[Message], threshold: int, send: Send) -> None:
        self._requests = dict(enumerate(requests, _FIRST_SEAT))
        self._threshold, self._send = threshold, send
        self._width = bytes_of_a_digit(len(requests))
        self._errors: dict[int, Error | None] = {}  # of those that dropped out; None for silence
        self._summed: dict[int, dict[str, Any]] = {}  # what those in the sum said openly

    def run(self) -> list[Message]:
        outcomes: dict[int, Any] = {}
        text = f"too few were left for a secure sum, which needs {self._threshold}"
        logging.getLogger("flwr").addFilter(_is_not_workflows)
        try:
            while len(seats := self._requests.keys() - self._errors.keys()) >= self._threshold:
                with suppress(_EarlyDropOutError):
                    mean = self._attempt(sorted(seats))
                    outcomes = self._mean_replies(mean) if mean.tensors else {}
                    break
        except (IndexError, KeyError, TypeError, ValueError) as error:
            text = f"some site spoilt the secure sum ({one_line(error)[:99]})"
        finally:
            logging.getLogger("flwr").removeFilter(_is_not_workflows)
        outcomes = (
            self._errors | outcomes
            if outcomes
            else dict.fromkeys(self._requests, Error(wire.SITE_FAILED, text)) | self._errors
        )
        return [Message(one, reply_to=self._requests[s]) for s, one in outcomes.items() if one]

    def _attempt(self, seats: list[int]) -> Parameters:
        state = {MAIN_CONFIGS_RECORD: ConfigRecord({WorkflowKey.CURRENT_ROUND: 1})}
        context = Context(1, 1, {}, RecordDict({**state, MAIN_PARAMS_RECORD: ArrayRecord()}), {})
        strategy = _Seats(seats)
        workflow = SecAggPlusWorkflow(
            1.0,  # every site shares its keys with every other
            self._threshold,
            max_weight=1.0,
            clipping_range=BASE / 2,
            quantization_range=BASE,
            modulus_range=256**self._width,
        )
        workflow(cast(Grid, self), LegacyContext(context, strategy=strategy))
        return strategy.mean

    def send_and_receive(self, messages: Sequence[Message], timeout: None) -> list[Message]:
        """One stage, as the workflow asks it of a `Grid`."""
        asked = {message.metadata.dst_node_id: message for message in messages}
        stage = messages[0].content.config_records[RECORD_KEY_CONFIGS][Key.STAGE]
        sent = self._send([self._stage_for(seat, message) for seat, message in asked.items()])
        by_site = {(reply.metadata.src_node_id, reply.metadata.group_id): reply for reply in sent}
        parcels: dict[int, Parcel] = {}
        for seat in asked:
            to = self._requests[seat].metadata
            reply = by_site.get((to.dst_node_id, to.group_id))
            if reply is None or reply.has_error():
                self._errors[seat] = reply.error if reply else None
                continue
            try:
                parcels[seat] = self._open(reply, str(stage), asked.keys() - {seat})
            except Exception as error:  # a site can send anything
                self._reject(seat, f"its reply cannot be read ({one_line(error)[:200]})")
        if stage == Stage.COLLECT_MASKED_VECTORS:
            layouts = {str(seat): _public_layout(parcel) for seat, parcel in parcels.items()}
            for seat in map(int, checks.odd_ones_out(layouts)):
                self._reject(seat, "its arrays are unlike the others'")
                del parcels[seat]
            self._summed = {seat: parcel.info for seat, parcel in parcels.items()}
        elif stage != Stage.UNMASK and len(parcels) < len(asked):
            raise _EarlyDropOutError
        return [Message(_as_flowers(one), reply_to=asked[seat]) for seat, one in parcels.items()]

    def _stage_for(self, seat: int, message: Message) -> Message:
        request, stage = self._requests[seat], message.content.config_records[RECORD_KEY_CONFIGS]
        config, to = request.content.config_records["config"], request.metadata
        own = {"kind": to.message_type, "seat": seat, "width": self._width}
        flat = FlatArrays.of({})
        if stage[Key.STAGE] == Stage.COLLECT_MASKED_VECTORS:
            flat = FlatArrays(request.content.array_records["arrays"], str(config["layout"]))
        content = wire.pack(json.loads(str(config["info"])) | own, flat)
        content["stage"] = stage
        return Message(content, to.dst_node_id, wire.SECURE, group_id=to.group_id)

    def _open(self, reply: Message, stage: str, others: set[int]) -> Parcel:
        parcel = Parcel.unpack(reply.content)
        keys = {
            Stage.SETUP: {Key.PUBLIC_KEY_1, Key.PUBLIC_KEY_2},
            Stage.SHARE_KEYS: {Key.DESTINATION_LIST, Key.CIPHERTEXT_LIST},
            Stage.UNMASK: {Key.NODE_ID_LIST, Key.SHARE_LIST},
        }
        if parcel.stage is None or set(parcel.stage) != keys.get(stage, set()):
            raise ValueError("it is not of this stage")
        if stage == Stage.SHARE_KEYS:
            seats, texts = (
                cast(list[Any], parcel.stage[key])
                for key in (Key.DESTINATION_LIST, Key.CIPHERTEXT_LIST)
            )
            if sorted(seats) != sorted(others) or len(texts) != len(seats):
                raise ValueError("its shares are not one for each other site")
        if stage == Stage.COLLECT_MASKED_VECTORS:
            fine, wide = (sum(math.prod(s) for _, s in part) for part in parcel.info["layouts"])
            shapes = [(1,), (FINE.digits, fine), (WIDE.digits, wide)]
            expected = {(str(i), "uint8", (*shape, self._width)) for i, shape in enumerate(shapes)}
            if checks.layout_of(parcel.arrays) != expected:
                raise ValueError("its values do not fit their layout")
        return parcel

    def _reject(self, seat: int, why: str) -> None:
        self._errors[seat] = Error(wire.SITE_FAILED, why)

    def _mean_replies(self, mean: Parameters) -> dict[int, RecordDict]:
        count, (seat, public) = len(self._summed), next(iter(self._summed.items()))
        sums = [np.rint(digits * count) for digits in to_ndarrays(mean)]
        fine, wide = (
            FINE.decode(sums[0], public["layouts"][0]),
            WIDE.decode(sums[1], public["layouts"][1]),
        )
        sent = Parcel.unpack(self._requests[seat].content).arrays
        before = join({"weights": select(sent, "weights")})
        info, arrays = mean_reply(fine, wide, count, before, public["dtypes"])
        flat = FlatArrays.of(arrays)
        return {seat: wire.pack(own | info, flat) for seat, own in self._summed.items()}


def _public_layout(parcel: Parcel) -> str:
    return json.dumps([parcel.info["layouts"], parcel.info.get("dtypes")])


def _as_flowers(parcel: Parcel) -> RecordDict:
    content = fitres_to_recorddict(FitRes(Status(Code.OK, ""), _NOTHING, 1, {}), True)
    masked = [ndarray_to_bytes(from_bytes(parcel.arrays[key])) for key in sorted(parcel.arrays)]
    content[RECORD_KEY_CONFIGS] = ConfigRecord(
        {**(parcel.stage or {}), Key.MASKED_PARAMETERS: masked}
    )
    return content


def _is_not_workflows(record: logging.LogRecord) -> bool:
    return "secaggplus" not in record.filename
