"""The server's half of a secure sum over sites."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
from flwr.app import Error, Message, RecordDict

from fedcausal_app._flower import secagg
from fedcausal_app._flower.grids import NODE_LOST
from fedcausal_app._flower.secagg import SCHEME, Vectors
from fedcausal_app.common.arrays import Arrays
from fedcausal_app.errors import one_line
from fedcausal_app.privacy.fixed_point import (
    BASE,
    FINE,
    WIDE,
    bytes_of_a_digit,
    from_bytes,
    mean_fields,
)
from fedcausal_app.protocol.failures import SITE_FAILED
from fedcausal_app.protocol.packing import FlatArrays, pack, unpack, unpack_fields
from fedcausal_app.protocol.replies import MaskedReply
from fedcausal_app.protocol.requests import REQUESTS, SecureStage
from fedcausal_app.server import checks
from fedcausal_app.server.replies import TOO_FEW, UNLIKE_OTHERS

Send = Callable[[Sequence[Message]], Iterable[Message]]


class _EarlyDropOutError(Exception):
    """Flower cannot unmask after a site has left before sharing its keys, so the sum restarts."""


class SecureSum:
    """Takes `requests` of one kind through the four stages, and needs `threshold` of their sites.

    `weights` are the model's, from which sites send their changes.
    """

    def __init__(
        self, requests: Sequence[Message], weights: Arrays, threshold: int, send: Send
    ) -> None:
        self._requests = dict(enumerate(requests, secagg.FIRST_SEAT))
        self._weights, self._threshold, self._send = weights, threshold, send
        self._width = bytes_of_a_digit(len(requests))
        self._errors: dict[int, Error | None] = {}  # of those that dropped out; None for silence
        self._has_unmasked = self.has_result = False
        self._summed: dict[int, MaskedReply] = {}

    def run(self) -> list[Message]:
        """Ordinary replies to the requests, in which every summed field holds the mean."""
        means: dict[int, RecordDict] = {}
        why = f"{TOO_FEW}, which needs {self._threshold}"
        try:
            while len(seats := self._requests.keys() - self._errors.keys()) >= self._threshold:
                with suppress(_EarlyDropOutError):
                    mean = secagg.unmasked_mean(
                        sorted(seats), self._threshold, BASE, 256**self._width, self._run_stage
                    )
                    means = self._mean_replies(mean) if mean else {}
                    # Too many neighbours of one site may have left. No mask was then removed, so
                    # the rest can begin again in a new ring.
                    if mean or self._has_unmasked or seats.isdisjoint(self._errors):
                        break
        except (IndexError, KeyError, TypeError, ValueError) as error:
            why = f"some site spoilt the secure sum ({one_line(error)[:99]})"
        self.has_result = bool(means)
        return [
            Message(outcome, reply_to=request)
            for seat, request in self._requests.items()
            if (outcome := means.get(seat) or self._errors.get(seat, Error(SITE_FAILED, why)))
        ]

    @property
    def awaits(self) -> list[str]:
        """The sites whose connection was lost, if the sum failed for no other reason."""
        codes = {error.code if error else None for error in self._errors.values()}
        is_lost = codes == {NODE_LOST} and not self.has_result
        return [self._requests[seat].metadata.group_id for seat in self._errors] if is_lost else []

    def _run_stage(self, stage: str, sent: dict[int, bytes]) -> dict[int, tuple[bytes, Vectors]]:
        self._has_unmasked |= stage == secagg.UNMASK
        messages = self._send([self._message(seat, stage, sent[seat]) for seat in sent])
        by_site = {(m.metadata.src_node_id, m.metadata.group_id): m for m in messages}
        replies: dict[int, MaskedReply] = {}
        for seat in sent:
            to = self._requests[seat].metadata
            message = by_site.get((to.dst_node_id, to.group_id))
            if message is None or message.has_error():
                self._errors[seat] = message.error if message else None
                continue
            try:
                replies[seat] = self._open(message, stage, sent[seat], seat)
            except Exception as error:  # a site can send anything
                why = f"its reply cannot be read ({one_line(error)[:200]})"
                self._errors[seat] = Error(SITE_FAILED, why)
        if stage == secagg.COLLECT:
            layouts = {seat: repr((reply.layouts, reply.dtypes)) for seat, reply in replies.items()}
            for seat in checks.odd_ones_out(layouts):
                self._errors[seat] = Error(SITE_FAILED, UNLIKE_OTHERS)
                del replies[seat]
            self._summed = {seat: reply.replace(masked={}) for seat, reply in replies.items()}
        elif stage != secagg.UNMASK and len(replies) < len(sent):
            raise _EarlyDropOutError
        return {
            seat: (reply.stage, [from_bytes(reply.masked[key]) for key in sorted(reply.masked)])
            for seat, reply in replies.items()
        }

    def _message(self, seat: int, stage: str, record: bytes) -> Message:
        """The site's request as one stage. Only the stage that collects its work has the arrays."""
        content, to = self._requests[seat].content, self._requests[seat].metadata
        request = unpack_fields(REQUESTS[to.message_type], content)
        secure = SecureStage(seat=seat, width=self._width, record=record, scheme=SCHEME)
        request = request.replace(secure=secure)
        flat = FlatArrays.within(content) if stage == secagg.COLLECT else None
        return Message(pack(request, flat), to.dst_node_id, request.kind, group_id=to.group_id)

    def _open(self, message: Message, stage: str, asked: bytes, seat: int) -> MaskedReply:
        reply = unpack(MaskedReply, message.content)
        if reply.scheme != SCHEME:
            raise ValueError(f"its masks are not {SCHEME}")
        secagg.check_answer(stage, reply.stage, asked, seat)
        if stage == secagg.COLLECT:
            fine, wide = (sum(math.prod(shape) for _, shape in part) for part in reply.layouts)
            shapes = [(1,), (FINE.digits, fine), (WIDE.digits, wide)]  # the first is Flower's
            expected = {(str(i), "uint8", (*shape, self._width)) for i, shape in enumerate(shapes)}
            if checks.layout_of(reply.masked) != expected:
                raise ValueError("its values do not fit their layout")
        return reply

    def _mean_replies(self, mean: Vectors) -> dict[int, RecordDict]:
        count, (seat, first) = len(self._summed), next(iter(self._summed.items()))
        fine = FINE.decode(np.rint(mean[0] * count), first.layouts[0])
        wide = WIDE.decode(np.rint(mean[1] * count), first.layouts[1])
        if wide["sites"] != count:
            raise ValueError("its masks do not cancel")
        kind = REQUESTS[self._requests[seat].metadata.message_type].reply_type
        means = mean_fields(kind, fine, wide, self._weights, first.dtypes)
        shared = FlatArrays.of(kind(**means).arrays())
        return {
            seat: pack(kind.model_validate_json(reply.public).replace(**means), shared)
            for seat, reply in self._summed.items()
        }
