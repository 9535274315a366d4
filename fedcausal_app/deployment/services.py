"""The two long-running commands of a deployment: the server's, and a site's."""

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

from fedcausal_app.clients.profile import SiteProfile, read_profile
from fedcausal_app.deployment import keys
from fedcausal_app.deployment.connection import Connection
from fedcausal_app.deployment.control import Control, controlling
from fedcausal_app.deployment.provision import write_connection
from fedcausal_app.deployment.proxy import find_nginx, nginx_config
from fedcausal_app.deployment.server_folder import ServerFolder
from fedcausal_app.environment import flower_environment, free_port
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.storage import locked, user_path

_START_SECONDS = 300
_SECONDS_BEFORE_RESTART = 3
_SET_PARENT_DEATH_SIGNAL = 1


def serve_server(folder: str | Path) -> None:
    """Run the SuperLink on loopback behind its proxy, with the keys in `sites/` registered.

    It keeps no database: a run's state is in the run's folder, and the registry in those files.
    """
    server, nginx = ServerFolder.find(folder), find_nginx()
    config, path = server.config, server.path
    with ExitStack() as stack:
        stack.enter_context(locked(path, "This server is running already. Stop that one first."))
        for address in (("127.0.0.1", config.control_port), (config.listen, config.port)):
            _check_free(address, path)
        (path / "nginx.conf").write_text(nginx_config(config))
        write_connection(server, path)
        command = ["flower-superlink", "--host", "127.0.0.1", "--port", str(config.control_port)]
        command += ["--ssl-ca-certfile", str(path / "ca.crt"), "--enable-supernode-auth"]
        command += ["--ssl-certfile", str(path / "server.crt")]
        command += ["--ssl-keyfile", str(path / "server.key")]
        command += ["--disable-runtime-dependency-installation"]
        superlink = stack.enter_context(_running(command, path / "flwr"))
        _wait_until_up(server, superlink)

        control = stack.enter_context(controlling(Connection.to(server)))
        registered = _register(control, server, None)
        command = [nginx, "-e", "stderr", "-p", str(path), "-c", "nginx.conf"]
        proxy = stack.enter_context(_running(command, path / "flwr"))
        print(f"Sites can connect to {config.host}, port {config.port}.", flush=True)
        while superlink.poll() is None and proxy.poll() is None:
            registered = _register(control, server, registered)
            time.sleep(1)
        ended = "The SuperLink" if proxy.poll() is None else "nginx"
        raise RunError(f"{ended} has ended. Its last lines above say why.")


def serve_site(given: str | Path) -> None:
    """Run the site's SuperNode, and start it again whenever it loses the server."""
    path = profile_path(given)
    profile = read_profile(path)
    _check_site(profile, path)
    profile.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(profile.state, f"Site {profile.name!r} is running already. Stop that one first."):
        # As a file, since Flower's own syntax cannot quote every path.
        node_config = profile.state / "node.toml"
        quoted = "".join(
            c if c not in '"\\' and c >= " " else f"\\u{ord(c):04x}" for c in str(path)
        )
        node_config.write_text(f'profile = "{quoted}"\n', encoding="utf-8")
        command = ["flower-supernode", "--superlink", str(profile.server)]
        command += ["--root-certificates", str(profile.certificate)]
        command += ["--auth-supernode-private-key", str(profile.key)]
        command += ["--node-config", str(node_config)]
        while True:
            with _running([*command, "--port", str(free_port())], profile.state / "flwr") as node:
                node.wait()
            print(
                "The node has stopped, and will try again. After a crash, the server takes it back "
                "within a minute. If this goes on, run `fedcausal doctor --site`.",
                flush=True,
            )
            time.sleep(_SECONDS_BEFORE_RESTART)


def profile_path(given: str | Path) -> Path:
    path = Path(os.path.abspath(user_path(given)))
    return path / "site.yaml" if path.is_dir() else path


def _check_site(profile: SiteProfile, path: Path) -> None:
    if not profile.server:
        raise InputError(f"{path} names no server. Add a line `server: HOST:PORT`.")
    if not profile.data.exists():
        raise InputError(f"There is no folder or file {profile.data}. Correct 'data' in {path}.")
    keys.read_private_key(profile.key)
    keys.days_left(profile.certificate)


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


def _register(control: Control, server: ServerFolder, before: object) -> object:
    """Follow the key files, if they are not as `before`. Returns how they are now."""
    files, now = server.public_keys, {}
    for name, path in files.items():
        with suppress(OSError):  # it was revoked just now
            now[name] = path.read_bytes()
    for line in control.register_only(files) if now != before else ():
        print(line, flush=True)
    return now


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
        process.terminate()  # a node then signs off, and can return at once
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
