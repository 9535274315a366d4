"""Connect to a SuperLink's control routes, and read what the deployment is doing now."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import httpx

from fedcausal_app._flower.control import Control, NodeStatus
from fedcausal_app._flower.environment import proxy_bypass, using_environment
from fedcausal_app.common.events import EVENT_MARK, Event, duration
from fedcausal_app.deployment.connection import Connection, find_connection
from fedcausal_app.deployment.keys import days_left
from fedcausal_app.errors import RunError, one_line
from fedcausal_app.stored.files import FORMAT


@contextmanager
def controlling(connection: Connection) -> Iterator[Control]:
    """Yield a client for this SuperLink. A request that fails in the block raises `RunError`."""
    address = connection.address
    if connection.certificate:
        days_left(connection.certificate)  # raises if the file is no certificate
    with using_environment(proxy_bypass()):
        control = Control(address, connection.certificate, connection.is_insecure)
    try:
        with closing(control):
            yield control
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        fix = " It takes runs only on the server, from its own user." if status == 403 else ""
        raise RunError(f"{address} refused: {status}.{fix}") from error
    except httpx.TransportError as error:
        raise RunError(
            f"Cannot reach the SuperLink at {address} ({one_line(error)}). Start "
            "`fedcausal deploy server`; `fedcausal resume` then goes on with a run that had begun."
        ) from error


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
            states = {site: state for site, state in states.items() if state.startswith("declined")}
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


def _state_of(node: NodeStatus, states: dict[str, str]) -> str:
    if node.status == "online":
        return states.get(node.name, "idle")
    if not node.last_heard:
        return "has never connected"
    return f"not connected, silent for {duration(time.time() - node.last_heard)}"


def describe_status(status: dict[str, Any]) -> list[str]:
    """The status as lines of text."""
    lines = ["No run has been submitted since the server started."]
    if run := status["run"]:
        place = f", in {run['folder']}" if run["folder"] else ""
        lines = [f"Run {run['id']} is {run['state']}{place}"]
        parts = [run["step"], run["rounds"] and f"round {run['round']} of {run['rounds']}"]
        parts.append(run["seconds_left"] and f"about {duration(run['seconds_left'])} left")
        lines += filter(None, [", ".join(filter(None, parts)), run["error"]])
    width = max(map(len, status["sites"]), default=0)
    return lines + [f"  {site:<{width}}  {state}" for site, state in status["sites"].items()]
