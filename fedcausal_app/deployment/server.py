"""`fedcausal deploy server`: the SuperLink and its proxy, kept in step with the sites' keys."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from fedcausal_app._flower.control import Control
from fedcausal_app._flower.environment import SUPERLINK, flower_environment
from fedcausal_app.deployment import keys
from fedcausal_app.deployment.connection import find_connection
from fedcausal_app.deployment.control import controlling
from fedcausal_app.deployment.provision import write_configs
from fedcausal_app.deployment.server_folder import ServerFolder, find_nginx
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.stored.files import locked

_START_SECONDS = 300
_SET_PARENT_DEATH_SIGNAL = 1


def serve_server(folder: str | Path) -> None:
    """Run the SuperLink on loopback behind its proxy, with the keys in `sites/` registered.

    It keeps no database: a run's state is in the run's folder, and the registry in those files.
    """
    server = ServerFolder.find(folder)
    nginx = find_nginx()
    config, path = server.config, server.path
    with ExitStack() as stack:
        stack.enter_context(locked(path, "This server is running already. Stop that one first."))
        for address in (("127.0.0.1", config.control_port), (config.listen, config.port)):
            _check_free(address, path)
        write_configs(server, path)
        superlink = stack.enter_context(_running(superlink_command(server), path / "flwr"))
        _wait_until_up(server, superlink)

        control = stack.enter_context(controlling(find_connection(str(path))))
        registered = _read_key_files(server)
        _register_only(control, server.public_keys)
        command = [nginx, "-e", "stderr", "-p", str(path), "-c", "nginx.conf"]
        proxy = stack.enter_context(_running(command, path / "flwr"))
        print(f"Sites can connect to {config.host}, port {config.port}.", flush=True)
        while superlink.poll() is None and proxy.poll() is None:
            if registered != (registered := _read_key_files(server)):
                _register_only(control, server.public_keys)
                write_configs(server, path)
                proxy.send_signal(signal.SIGHUP)
            time.sleep(1)
        ended = "The SuperLink" if proxy.poll() is None else "nginx"
        raise RunError(f"{ended} has ended. Its last lines above say why.")


def superlink_command(server: ServerFolder) -> list[str]:
    """Return the command that starts a SuperLink on loopback, with TLS and node authentication."""
    return [
        *SUPERLINK,
        *("--enable-supernode-auth", "--port", str(server.config.control_port)),
        *("--ssl-ca-certfile", str(server.path / "ca.crt")),
        *("--ssl-certfile", str(server.path / "server.crt")),
        *("--ssl-keyfile", str(server.path / "server.key")),
    ]


def _check_free(address: tuple[str, int], folder: Path) -> None:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    deadline = time.monotonic() + 10  # a killed server's processes take a moment to end
    while True:
        try:
            return socket.create_server(address, family=family).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise InputError(
                    f"Cannot listen on {address[0]}, port {address[1]} "
                    f"({os.strerror(error.errno or 0)}). Change it in {folder / 'server.yaml'}."
                ) from None
            time.sleep(0.2)


def _wait_until_up(server: ServerFolder, superlink: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while superlink.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            return socket.create_connection(("127.0.0.1", server.config.control_port), 1).close()
        time.sleep(0.2)
    raise RunError("The SuperLink did not start. Its last lines above say why.")


def _read_key_files(server: ServerFolder) -> dict[str, bytes]:
    contents = {}
    for name, path in server.public_keys.items():
        with suppress(OSError):  # it was revoked just now
            contents[name] = path.read_bytes()
    return contents


def _register_only(control: Control, files: dict[str, Path]) -> None:
    """Register these sites' keys and revoke all others. Prints each change or fault."""
    wanted = {}
    for name, path in files.items():
        try:
            wanted[keys.pem(keys.read_public_key(path))] = name
        except (InputError, OSError) as error:
            print(error, flush=True)
    for node in control.nodes():
        if wanted.get(node.public_key) == node.name:
            del wanted[node.public_key]
        else:
            control.unregister(node)
            print(f"Revoked {node.name}", flush=True)
    for key, name in wanted.items():
        try:
            control.register(name, key)
            print(f"Registered {name}", flush=True)
        except httpx.HTTPStatusError:
            print(f"Cannot register {name}: its key was revoked. Give it a new one.", flush=True)


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


@contextmanager
def _running(command: Sequence[str], home: Path) -> Iterator[subprocess.Popen[bytes]]:
    home.mkdir(exist_ok=True)
    process = subprocess.Popen(
        command,
        cwd=home,
        env=flower_environment() | {"FLWR_HOME": str(home)},
        stdin=subprocess.DEVNULL,
        preexec_fn=_end_with_parent,
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
