"""What a deployment is doing now: its latest run, and each site's state."""

import json
import time
from contextlib import suppress
from typing import Any

from fedcausal_app._flower.control import Node
from fedcausal_app.common.events import EVENT_MARK, Event, duration
from fedcausal_app.deployment.connection import find_connection
from fedcausal_app.deployment.control import controlling
from fedcausal_app.stored.files import FORMAT


def read_status(engine: str) -> dict[str, Any]:
    """What `fedcausal status --json` prints. `docs/deployment.md` lists the keys."""
    with controlling(find_connection(engine)) as control:
        nodes, latest = control.nodes(), control.latest_run()
        log = control.log_so_far(latest.run_id) if latest else ""
    run: dict[str, Any] | None = None
    states: dict[str, str] = {}
    if latest:
        run = {"id": latest.run_id, "state": latest.state}
        run |= dict.fromkeys(("folder", "step", "round", "rounds", "seconds_left", "error"))
        for line in log.splitlines():
            with suppress(KeyError, TypeError, ValueError):  # a line may be cut short
                if line.startswith(EVENT_MARK):
                    _apply(json.loads(line.removeprefix(EVENT_MARK)), run, states)
        if run["state"] not in ("pending", "starting", "running"):
            run |= {"step": None, "seconds_left": None}
            states = {site: one for site, one in states.items() if one.startswith("declined")}
    sites = {node.name or str(node.node_id): _state_of(node, states) for node in nodes}
    return {"format": FORMAT, "run": run, "sites": dict(sorted(sites.items()))}


def _apply(event: Event, run: dict[str, Any], states: dict[str, str]) -> None:
    match event["event"]:
        case "sites":
            states |= {site.partition("/")[0]: state for site, state in event["states"].items()}
        case "status":
            run |= {"step": event["text"], "folder": event.get("folder", run["folder"])}
        case "round":
            run |= {key: event[key] for key in ("round", "rounds", "seconds_left")}
            run["step"] = "Training"
        case "finished" | "counted":  # Flower marks the run only when its process has ended
            run["state"] = "completed"
        case "failed" | "bad-input":
            run["error"] = event["text"]


def _state_of(node: Node, states: dict[str, str]) -> str:
    if node.status == "online":
        return states.get(node.name, "idle")
    if not node.last_heard:
        return "has never connected"
    return f"not connected, silent for {duration(time.time() - node.last_heard)}"


def describe_status(status: dict[str, Any]) -> list[str]:
    """The status as lines of text."""
    lines = ["No run has been submitted since the server started."]
    if run := status["run"]:
        lines = [
            f"Run {run['id']} is {run['state']}"
            + (f", in {run['folder']}" if run["folder"] else "")
        ]
        parts = [run["step"], run["rounds"] and f"round {run['round']} of {run['rounds']}"]
        parts.append(run["seconds_left"] and f"about {duration(run['seconds_left'])} left")
        lines += filter(None, [", ".join(filter(None, parts)), run["error"]])
    width = max(map(len, status["sites"]), default=0)
    return lines + [f"  {site:<{width}}  {state}" for site, state in status["sites"].items()]
