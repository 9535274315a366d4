"""A site's half of a secure sum: its reply as whole digits, under Flower's masks."""

from collections.abc import Callable
from typing import Any

from fedcausal_app._flower.secagg import SCHEME, Vectors, answer_stage
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.common.arrays import clip_change
from fedcausal_app.errors import RefusalError
from fedcausal_app.privacy.fixed_point import FINE, WIDE, summands, to_bytes
from fedcausal_app.privacy.policy import OPEN, SUMMED
from fedcausal_app.protocol.replies import MaskedReply, Reply, TrainReply
from fedcausal_app.protocol.requests import SiteRequest
from fedcausal_app.stored.files import atomic


def answer_securely(
    runtime: SiteRuntime,
    request: SiteRequest,
    reply_to: Callable[[SiteRuntime, SiteRequest], Reply],
) -> MaskedReply:
    """Answer one stage. `reply_to` does the site's work, at the stage that collects it."""
    if not (stage := request.secure):
        raise RefusalError("Under secure aggregation a site answers only in a secure sum.")
    if stage.scheme != SCHEME:
        raise RefusalError(f"The server's masks are not {SCHEME}. Install the same release.")
    described: dict[str, Any] = {}

    def digits() -> Vectors:
        reply, share = reply_to(runtime, request), 1.0
        if isinstance(reply, TrainReply):
            before = {name: request.weights[name] for name in reply.weights}
            clipped = clip_change(reply.weights, before, runtime.settings.clip_norm)
            reply, share = reply.replace(weights=clipped), reply.weight / request.total_weight
        summed, public = (runtime.policy.fields(type(reply), rule) for rule in (SUMMED, OPEN))
        fine, wide = summands(reply, summed, request.weights, share)
        described.update(
            layouts=[[(name, part[name].shape) for name in part] for part in (fine, wide)],
            dtypes={name: array.dtype.name for name, array in reply.arrays().items()},
            public=reply.model_dump_json(include=set(public)),
        )
        return [FINE.encode(fine), WIDE.encode(wide)]

    # The secrets wait on disk, since the next stage may reach another process.
    path = runtime.store(request.site).folder / "secure-sum"
    result = answer_stage(stage.record, stage.seat, path.read_bytes, digits)
    if result.secrets:
        with atomic(path, sole_writer=True, durable=False) as scratch:
            scratch.write_bytes(result.secrets)
    else:
        path.unlink()  # so that the site can never give both kinds of share
    masked = {str(i): to_bytes(vector, stage.width) for i, vector in enumerate(result.masked)}
    return MaskedReply(stage=result.answer, scheme=SCHEME, masked=masked, **described)
