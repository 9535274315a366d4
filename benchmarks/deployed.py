"""A real deployment on this machine, for the benchmarks and the tests."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fedcausal_app._flower.environment import flower_environment, free_port
from fedcausal_app.deployment import provision
from fedcausal_app.deployment.connection import find_connection
from fedcausal_app.deployment.control import controlling
from fedcausal_app.errors import RunError

FEDCAUSAL = [sys.executable, "-m", "fedcausal_app"]


def wait_for(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.2)


def classes_in(data: Path) -> list[str]:
    """The classes of a <site>/<class>/<image> folder."""
    return sorted({folder.name for folder in data.glob("*/*/")})


class Deployment:
    """A SuperLink behind nginx and a node for each site, all on loopback."""

    host = "127.0.0.1"

    def __init__(
        self, folder: Path, sites: Sequence[str] = (), classes: Sequence[str] = ()
    ) -> None:
        """Without `sites`, the folder must hold a federation already."""
        self.folder, self.port, self.control_port = folder, free_port(), free_port()
        self._services: dict[str, subprocess.Popen[bytes]] = {}
        ports: dict[str, Any] = {"port": self.port, "control-port": self.control_port}
        if sites:
            provision.initialise(folder, sites, host=self.host, classes=classes, **ports)

    def configure(self, site: str, **values: object) -> None:
        path = self.folder / "sites" / site / "site.yaml"
        lines = [line for line in path.read_text().splitlines() if line.split(":")[0] not in values]
        path.write_text("\n".join([*lines, *(f"{key}: {value}" for key, value in values.items())]))

    def on(self, machine: str) -> list[str]:
        """What goes before a command to run it on `server` or at a site."""
        return []

    def start(self, name: str) -> None:
        """With the start script that `deploy init` wrote."""
        script = self.folder / ("server" if name == "server" else f"sites/{name}") / "start.sh"
        with (self.folder / f"{name}.log").open("ab") as log:
            self._services[name] = subprocess.Popen(
                [*self.on(name), script], env=flower_environment(), stdout=log, stderr=log
            )

    def replace_with_flowers_node(self, site: str) -> None:
        """Run Flower's own SuperNode with the site's key."""
        (service := self._services[site]).terminate()
        service.wait()
        folder = self.folder / "sites" / site
        command = ["flower-supernode", "--superlink", f"{self.host}:{self.port}"]
        command += ["--root-certificates", "ca.crt", "--auth-supernode-private-key", "site.key"]
        command += ["--port", str(free_port()), "--node-config", f"profile='{folder}/site.yaml'"]
        environment = flower_environment() | {"FLWR_HOME": str(folder / "flwr")}
        with (self.folder / f"{site}.log").open("ab") as log:
            self._services[site] = subprocess.Popen(
                [*self.on(site), *command], cwd=folder, env=environment, stdout=log, stderr=log
            )

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def wait(self, name: str) -> int:
        """The exit status of a service that ends by itself."""
        return self._services.pop(name).wait(60)

    def online(self) -> set[str]:
        with suppress(RunError), controlling(find_connection(str(self.folder))) as control:
            return {node.name for node in control.nodes() if node.status == "online"}
        return set()

    def kill(self, name: str) -> None:
        """As a power cut would."""
        service = self._services.pop(name)
        top = psutil.Process(service.pid)
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        service.wait()

    def close(self) -> None:
        for name in list(self._services):
            self.kill(name)


class Separated(Deployment):
    """Each machine is a network namespace, and only a bridge joins them. It needs root."""

    host = "10.77.0.1"

    def __init__(self, folder: Path, sites: Sequence[str], classes: Sequence[str]) -> None:
        super().__init__(folder, sites, classes)
        self._spaces = {name: f"fc{os.getpid()}-{name}" for name in ("server", *sites)}
        self._links = {name: f"site{number}" for number, name in enumerate(sites, 2)}
        for name, space in self._spaces.items():
            subprocess.run(["ip", "netns", "add", space], check=True)
            self._ip(name, "link set lo up")
        self._ip("server", "link add bridge0 up type bridge")
        self._ip("server", f"addr add {self.host}/24 dev bridge0")
        for name, link in self._links.items():
            self._ip("server", f"link add {link} type veth peer eth0 netns {self._spaces[name]}")
            self._ip("server", f"link set {link} master bridge0 up")
            self._ip(name, f"addr add 10.77.0.{link.removeprefix('site')}/24 dev eth0")
            self._ip(name, "link set eth0 up")

    def on(self, machine: str) -> list[str]:
        return ["ip", "netns", "exec", self._spaces[machine]]

    def link(self, site: str, state: str) -> None:
        self._ip("server", f"link set {self._links[site]} {state}")

    def close(self) -> None:
        super().close()
        for space in self._spaces.values():
            subprocess.run(["ip", "netns", "delete", space], check=True)

    def _ip(self, machine: str, command: str) -> None:
        subprocess.run(["ip", "-n", self._spaces[machine], *command.split()], check=True)


def one_site_a_domain(folder: Path, data: Path, **profile: object) -> Separated:
    sites = sorted(path.name for path in data.iterdir() if path.is_dir())
    deployment = Separated(folder, sites, classes_in(data))
    deployment.start("server")
    for site in sites:
        deployment.configure(site, data=data.absolute() / site, **profile)
        deployment.start(site)
    return deployment
