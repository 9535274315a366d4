"""Describe a reply: in full for the site's record, and in plain words for its console."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from flwr.app import Message

from fedcausal_app._flower.serde import serialize
from fedcausal_app.protocol import requests
from fedcausal_app.protocol.packing import FlatArrays

_SENT = {
    requests.RollCall.kind: "its name, classes and hardware",
    requests.InitialWeightsRequest.kind: "its own network's weights",
    requests.FrozenWeightsRequest.kind: "whether it has the frozen weights",
    requests.CountRequest.kind: "its class counts",
    requests.Question.kind: "sums over its images, for the method",
    requests.TrainRequest.kind: "the weights that it trained",
    requests.ValidationRequest.kind: "its validation scores",
    requests.TestRequest.kind: "its test scores",
    requests.AnalysisRequest.kind: "sums for the report",
    requests.Delivery.kind: "a receipt for the model",
    requests.StatusRequest.kind: "what it is busy with",
}


def describe_reply(reply: Message) -> dict[str, Any]:
    """Its kind, the names of its fields, the shapes of its arrays, its bytes and their hash."""
    described: dict[str, Any] = {"run": reply.metadata.run_id, "kind": reply.metadata.message_type}
    if reply.has_error():
        text = reply.error.reason or ""
        return described | {"error": text, "bytes": len(text.encode(errors="replace"))}
    content, raw = reply.content, serialize(reply.content)
    records: dict[str, Any] = {**content.config_records, **content.metric_records}
    fields = [f"{name}/{key}" for name, record in records.items() for key in record]
    arrays = {
        f"{name}/{key}": [array.dtype, list(array.shape)]
        for name, record in content.array_records.items()
        for key, array in record.items()
    }
    with suppress(Exception):  # ours are packed; another app's stand as they are
        own = FlatArrays.within(content).restore()
        values = json.loads(str(content.config_records["config"]["info"]))
        fields = [name for name, value in values.items() if value not in (None, {}, [])]
        arrays = {name: [one.dtype.name, list(one.shape)] for name, one in own.items()}
    digest = hashlib.sha256(raw).hexdigest()
    return described | {"fields": fields, "arrays": arrays, "bytes": len(raw), "sha256": digest}


def in_words(entry: dict[str, Any]) -> str:
    """What `describe_reply` gave, as a sentence."""
    if "error" in entry:
        return f"Sent no data, but this: {entry['error']}"
    what = _SENT.get(entry["kind"], f"a reply to {entry['kind']}")
    if "scheme" in entry["fields"]:
        what = f"{what}, under masks" if entry["arrays"] else "keys for a secure sum"
    arrays = f"{len(entry['arrays'])} array(s), " if entry["arrays"] else ""
    return f"Sent {what} ({arrays}{entry['bytes']:,} bytes)."
