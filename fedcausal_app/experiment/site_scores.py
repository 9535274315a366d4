"""The server's part of `evaluate --engine`: send a finished model out, and gather its scores."""

import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app.common.events import tell
from fedcausal_app.errors import InputError, RunError, one_line
from fedcausal_app.inference import model_files
from fedcausal_app.inference.model_spec import ModelSpec
from fedcausal_app.inference.scores import SiteEvaluations
from fedcausal_app.planning.plan import Plan, hash_of_files
from fedcausal_app.protocol.failures import unpack_error
from fedcausal_app.protocol.packing import pack, unpack
from fedcausal_app.protocol.replies import EvaluationReply
from fedcausal_app.protocol.requests import EvaluationRequest
from fedcausal_app.server.node_registry import DEPLOYED_TIMEOUT, NodeRegistry
from fedcausal_app.server.transport import Transport
from fedcausal_app.settings import Settings

_CONFIGURED = ("hf:", "open_clip:")  # whose networks are built from files


def score_at_sites(path: Path, asked: Settings, grid: Grid) -> dict[str, Any]:
    """Each site's scores of the model at `path` under `sites`, or under `declined` why it has none.

    Of the settings, only those of the sites and the timeouts count.
    """
    file = model_files.find_description(path)
    spec = model_files.read_description(file)
    if spec.site:
        raise InputError(
            f"{path} is calibrated to one site, and holds features of its images. Give the model "
            "that it was made from."
        )
    if spec.task.is_multi_label:
        raise InputError(
            "--engine cannot score a multi-label model. Have each site run `fedcausal evaluate` "
            "on its label file."
        )
    plan = _plan_for(spec, asked)
    request = EvaluationRequest(
        plan=plan.to_json(),
        description=json.dumps(model_files.description_of(spec)),
        weights=model_files.read_pinned(file.with_name("model.safetensors"), spec.weights_sha256),
        broadcast=model_files.read_calibration(file.parent, spec).familiar,
    )
    registry = NodeRegistry(plan, {})
    registry.call(grid, known=asked.sites)  # so that it goes on without those that stay away
    missing = {name: f"Site {name!r} gave no answer." for name in (*asked.sites, *registry.nodes)}
    missing |= registry.declined
    content = pack(request)
    messages = [Message(content, n, request.kind, group_id=s) for s, n in registry.nodes.items()]
    sites = {}
    for reply in Transport().send(grid, messages, asked.round_timeout or DEPLOYED_TIMEOUT):
        name = reply.metadata.group_id
        try:
            sites[name] = _read(reply, name, spec.classes) | {"task": spec.task.name}
            del missing[name]
        except (InputError, RunError) as fault:
            missing[name] = str(fault) if repr(name) in str(fault) else f"Site {name!r}: {fault}"
            tell("warning", missing[name])
    if not sites:
        raise InputError(f"No site scored the model. {' '.join(sorted(missing.values())[:4])}")
    return {"sites": dict(sorted(sites.items())), "declined": missing}


def _plan_for(spec: ModelSpec, asked: Settings) -> Plan:
    """It names the code and the encoder that the model needs, which is what a site consents to."""
    named = {"method": spec.method, "backbone": spec.backbone, "secure-aggregation": False}
    settings = Settings.from_flat(asked.to_flat() | named)
    pin = spec.encoder.weights_sha256 if spec.encoder else ""
    if not spec.encoder:  # a site without a network needs its packed copy's configuration
        pin = hash_of_files(spec.backbone, pretrained=spec.backbone.startswith(_CONFIGURED))
    return Plan(
        settings,
        uuid.uuid4().hex,
        spec.preprocessing,
        spec.encoder,
        weights_sha256=pin,
        evaluates=spec.weights_sha256,
    )


def _read(reply: Message, site: str, classes: Sequence[str]) -> dict[str, Any]:
    if reply.has_error():
        raise unpack_error(reply.error, f"Site {site!r}")
    try:
        sent = unpack(EvaluationReply, reply.content).model_dump(mode="json")
        counts = {name: int(sent["classes"][name]["count"]) for name in classes}
        found = sent.pop("scores") | sent | {"class_counts": counts, "sets": None, "adapted": False}
        SiteEvaluations.of({"sites": {site: found}}).grids()  # fails here if a score is missing
    except Exception as error:  # a node can send anything
        reason = one_line(error)[:200]
        raise RunError(f"Site {site!r} sent scores that cannot be read ({reason}).") from error
    return dict(found)
