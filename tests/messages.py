"""Read and alter messages beneath their types, as a faulty or hostile peer could."""

import json

from fedcausal_app._flower.secagg import pack_stage, unpack_stage
from fedcausal_app.protocol import requests
from fedcausal_app.protocol.packing import FlatArrays, pack, unpack
from fedcausal_app.protocol.replies import MaskedReply

ROLL_CALL, COUNT, ASK = requests.RollCall.kind, requests.CountRequest.kind, requests.Question.kind
TRAIN, VALIDATE = requests.TrainRequest.kind, requests.ValidationRequest.kind
TEST, ANALYSE = requests.TestRequest.kind, requests.AnalysisRequest.kind


def fields_in(content):
    return json.loads(content["config"]["info"])


def arrays_in(content):
    return FlatArrays.within(content).restore()


def rewrite(content, arrays=None, **fields):
    """Replace all the arrays, and some fields."""
    content["config"]["info"] = json.dumps(fields_in(content) | fields)
    if arrays is not None:
        flat = FlatArrays.of(arrays)
        content["arrays"], content["config"]["layout"] = flat.record, flat.layout


def is_reply(message):
    return message.metadata.dst_node_id == 1


def request_in(message):
    return unpack(requests.REQUESTS[message.metadata.message_type], message.content)


def stage_of(message):
    """The name of a request's stage in a secure sum, or None."""
    secure = getattr(request_in(message), "secure", None)
    return secure and unpack_stage(secure.record)["stage"]


def alter_stage(message, change):
    """`change` edits the keys and shares of a secure sum's request or reply."""
    payload = unpack(MaskedReply, message.content) if is_reply(message) else request_in(message)
    stage = unpack_stage(payload.stage if is_reply(message) else payload.secure.record)
    change(stage)
    if is_reply(message):
        message.content = pack(payload.replace(stage=pack_stage(stage)))
    else:
        secure = payload.secure.replace(record=pack_stage(stage))
        message.content = pack(payload.replace(secure=secure))
