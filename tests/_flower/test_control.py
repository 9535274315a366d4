"""What `_flower/control.py` assumes of a SuperLink, checked against a real one on loopback."""

import socket
import ssl
import subprocess
import threading
from base64 import b64encode
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pytest
from deployed import wait_for
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import sign_message

from fedcausal_app._flower.control import MAX_REQUEST_AGE, MIN_REQUEST_AGE, Control
from fedcausal_app._flower.environment import (
    flower_environment,
    free_port,
    proxy_bypass,
    using_environment,
)
from fedcausal_app.deployment import keys, provision
from fedcausal_app.deployment.server import superlink_command
from fedcausal_app.deployment.server_folder import ServerFolder
from fedcausal_app.engines.bundle import app_manifest

APP = """
import time
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

app, client = ServerApp(), ClientApp()

@app.main()
def main(grid, context):
    print("first\\n" + context.run_config["text"], flush=True)
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A SuperLink, started as `fedcausal deploy server` starts it."""
    folder = tmp_path_factory.mktemp("superlink")
    provision.initialise(folder, ["a"], host="127.0.0.1", **{"control-port": free_port()})
    server = ServerFolder.find(folder)
    environment = flower_environment() | {"FLWR_HOME": str(folder / "home")}
    superlink = psutil.Popen(
        superlink_command(server), cwd=folder, env=environment, stdin=subprocess.DEVNULL
    )
    try:
        wait_for(lambda: any(one.status == "LISTEN" for one in superlink.net_connections()))
        yield server
    finally:
        for process in (superlink, *superlink.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()
        superlink.wait()


@pytest.fixture
def control(server):
    with using_environment(proxy_bypass()):
        control = Control(server.control_address, server.path / "ca.crt", is_insecure=False)
    with closing(control):
        yield control


def node_called(name, control):
    return next((node for node in control.nodes() if node.name == name), None)


def test_a_key_is_listed_as_registered_and_is_refused_once_it_was_unregistered(control):
    key = keys.pem(keys.new_key().public_key())
    control.register("north", key)
    node = node_called("north", control)
    assert (node.public_key, node.status) == (key, "registered")

    control.unregister(node)
    assert node_called("north", control) is None
    with pytest.raises(httpx.HTTPStatusError):
        control.register("north", key)


def connect(server, key, age):
    """Connect as a SuperNode whose request was signed `age` seconds ago. Returns the status."""
    public = keys.pem(key.public_key())
    signed_at = (datetime.now(UTC) - timedelta(seconds=age)).isoformat()
    headers = {
        "content-type": "application/protobuf",
        TIMESTAMP_HEADER: signed_at,
        FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(public),
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(sign_message(key, signed_at.encode())),
    }
    return httpx.post(
        f"https://{server.control_address}/v1/fleet/activate-node",
        content=ActivateNodeRequest(public_key=public, heartbeat_interval=30).SerializeToString(),
        headers=headers,
        verify=ssl.create_default_context(cafile=server.path / "ca.crt"),
        trust_env=False,
    ).status_code


@pytest.mark.parametrize(
    ("refused", "taken"),
    [(MIN_REQUEST_AGE - 3, MIN_REQUEST_AGE + 1), (MAX_REQUEST_AGE + 1, MAX_REQUEST_AGE - 3)],
)
def test_a_node_comes_online_only_if_its_clock_is_close(server, control, refused, taken):
    key, name = keys.new_key(), f"age {taken}"
    control.register(name, keys.pem(key.public_key()))
    assert (connect(server, key, refused), connect(server, key, taken)) == (401, 200)
    assert node_called(name, control).status == "online"


def test_a_run_streams_whole_lines_until_it_is_stopped(control):
    text = "long" * 5000
    manifest = app_manifest("tiny", {"text": text}).replace("fedcausal_app.server_app", "tiny")
    Path("app").mkdir()
    Path("app/tiny.py").write_text(APP)
    Path("app/pyproject.toml").write_text(
        manifest.replace("fedcausal_app.client_app:app", "tiny:client")
    )
    run = control.start(Path("app"))
    lines = []
    for line in control.log_lines(run):
        lines.append(line)
        if line == text:
            assert text in control.log_so_far(run)
            control.stop(run)
    assert lines[lines.index(text) - 1] == "first"


def test_a_log_that_never_comes_leaves_no_reader_behind(monkeypatch):
    """One that outlived its socket would read from the next connection with that descriptor."""
    monkeypatch.setattr("fedcausal_app._flower.control._SECONDS_FOR_A_LOG", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener, using_environment(proxy_bypass()):

        def stall():
            with listener.accept()[0] as client:
                client.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
                while client.recv(4096):
                    pass

        server = threading.Thread(target=stall, daemon=True)
        server.start()
        with closing(Control(f"127.0.0.1:{listener.getsockname()[1]}", None, True)) as control:
            assert control.log_so_far(1) == ""
            server.join(10)
            assert not server.is_alive()  # the client has hung up
