"""A real deployment on loopback: a SuperLink behind nginx, and a SuperNode for each site."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
from support import BIN, command

from fedcausal_app.deployment.connection import find_connection
from fedcausal_app.deployment.control import controlling
from fedcausal_app.engines.environment import free_port
from fedcausal_app.errors import RunError


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Deployment:
    def __init__(self, folder, sites):
        self.folder, self.port, self.services = Path(folder), free_port(), {}
        self.control_port = free_port()
        done = command(
            *["deploy", "init", "--sites", ",".join(sites), "--host", "127.0.0.1", "--out", folder],
            *["--port", self.port, "--control-port", self.control_port],
        )
        assert done.returncode == 0, done.stderr

    def configure(self, site, **values):
        path = self.folder / "sites" / site / "site.yaml"
        lines = [line for line in path.read_text().splitlines() if line.split(":")[0] not in values]
        path.write_text("\n".join([*lines, *(f"{key}: {value}" for key, value in values.items())]))

    def start(self, name, bundle=None):
        """With the start script that `deploy init` wrote."""
        bundle = bundle or self.folder / ("server" if name == "server" else f"sites/{name}")
        environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        with (self.folder / f"{name}.log").open("ab") as log:
            self.services[name] = subprocess.Popen(
                [bundle / "start.sh"], env=environment, stdout=log, stderr=log, cwd=self.folder
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def online(self):
        with suppress(RunError), controlling(find_connection(str(self.folder))) as control:
            return {node.name for node in control.nodes() if node.status == "online"}
        return set()

    def stop(self, name, how=signal.SIGTERM):
        service = self.services.pop(name)
        children = psutil.Process(service.pid).children(recursive=True)
        service.send_signal(how)
        if how != signal.SIGKILL:
            service.wait(60)
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        service.wait()

    def close(self):
        for name in list(self.services):
            self.stop(name, signal.SIGKILL)
