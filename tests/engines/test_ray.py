"""Real Flower and Ray processes, on loopback."""

import json
import os
import shlex
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
import uuid
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
from deployed import wait_for
from support import BIN, ROOT, command, example, final_hash, quick_run, weights_of, with_python_path

import fedcausal_app
from fedcausal_app.common.hardware import GPU_FLAG

pytestmark = pytest.mark.ray
SMALL = ["--clients", "3", "--set", "local-steps=3", "--set", "profile=cpu"]
SMALL += ["--set", "report=false", "--set", "test-p=0"]


class Sandbox:
    """An environment whose processes can be found, and whose web requests go to a recorder."""

    def __init__(self, proxy_port):
        self.mark, self.requests, self.seen = uuid.uuid4().hex, [], set()
        self.environment = with_python_path(ROOT / "tests") | {"TEST_MARK": self.mark}
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            self.environment[name] = f"http://127.0.0.1:{proxy_port}"
        for name in ("no_proxy", "NO_PROXY", "FLWR_TELEMETRY_ENABLED", "FLWR_DISABLE_UPDATE_CHECK"):
            self.environment.pop(name, None)

    def start(self, *arguments, command="run", cores=2):
        """Start `fedcausal`. It starts a worker for each core, and each imports torch."""
        return subprocess.Popen(
            [BIN / "fedcausal", command, *SMALL * (command != "resume"), *arguments],
            env=self.environment | {"LOKY_MAX_CPU_COUNT": str(cores)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored after `&`
        )

    def processes(self):
        alive = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process not in self.seen and process.environ().get("TEST_MARK") == self.mark:
                    self.seen.add(process)
                if process in self.seen and process.status() != psutil.STATUS_ZOMBIE:
                    self.seen.update(process.children())
                    alive.append(process)
        return alive


@pytest.fixture
def sandbox():
    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            box.requests.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), Recorder) as proxy:
        box = Sandbox(proxy.server_address[1])
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield box
        for process in box.processes():
            with suppress(psutil.Error):
                process.kill()
        proxy.shutdown()


def test_two_runs_at_once_a_secure_one_matches_inline_and_one_fails(
    sandbox, on_clip, clip, domains
):
    sandbox.environment["FEDCAUSAL_CACHE"] = str(Path("cold").absolute())
    good = sandbox.start(
        *["--data", domains, "--target", "blue", "--backbone", f"open_clip:local-dir:{clip}"],
        *["--rounds", "1", "--set", "secure-aggregation=true", "--out", "a b'c"],
        *["--set", "tune=lora"],
    )
    crash = "--method", "user_methods:Crash", "--set", "quorum=1"
    bad = sandbox.start(*crash, "--out", "bad", cores=1)
    (output, errors), (_, failure) = good.communicate(timeout=600), bad.communicate(timeout=600)

    assert (good.returncode, errors) == (0, "")
    assert "test blue" in output
    assert final_hash("a b'c") == final_hash(
        on_clip(clients=3, rounds=1, secure_aggregation=True, tune="lora")
    )
    assert bad.returncode == 1
    assert failure.endswith("Site 'client-1': OSError: the scanner caught fire.\n")
    assert sandbox.processes() == []
    assert sandbox.requests == []


def test_a_comparison_runs_a_users_method_and_outlives_a_dead_worker(sandbox):
    Path("smooth.py").write_text(example("extending.md"))
    methods = "user_methods:Vanish,smooth:Smooth,scaffold"
    process = sandbox.start(
        "--methods", methods, "--rounds", "2", "--out", "out", command="compare"
    )
    _, errors = process.communicate(timeout=600)
    assert (process.returncode, errors.splitlines()[1:], sandbox.requests) == (1, [], [])
    assert "Vanish failed in runs/" in Path("out/table.md").read_text()
    for name in ("smooth:Smooth", "scaffold"):
        (folder,) = Path("out/runs").glob(f"{name[:6]}*")
        assert final_hash(folder) == final_hash(quick_run(method=name))
    wait_for(lambda: not sandbox.processes(), 60)


def rounds_done():
    path = Path("out/checkpoint/state.json")
    return json.loads(path.read_text())["round"] if path.exists() else 0


def test_a_stopped_run_leaves_nothing_behind_and_resumes_exactly(sandbox):
    endless = "--rounds", "9999", "--set", "lr-schedule=constant"
    stop_in_a_later_round(sandbox, sandbox.start(*endless, "--out", "out", cores=1), signal.SIGINT)
    stop_in_a_later_round(sandbox, sandbox.start("out", command="resume", cores=1), signal.SIGKILL)
    rounds = rounds_done() + 1
    resumed = fedcausal_app.resume("out", rounds=rounds, engine="inline", progress=False)
    assert final_hash(resumed) == final_hash(quick_run(rounds=rounds, lr_schedule="constant"))


def stop_in_a_later_round(sandbox, process, stop):
    before = rounds_done()
    wait_for(lambda: rounds_done() > before or process.poll() is not None)

    running = sandbox.processes()
    assert any("raylet" in one.name() for one in running)
    # This is the process that probes cloud metadata addresses.
    assert not any(part.endswith("dashboard.py") for one in running for part in one.cmdline())
    (scratch,) = {one.cwd() for one in running if "--simulation" in one.cmdline()}
    listening = [
        ip_address(connection.laddr.ip)
        for one in running
        for connection in one.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in listening)

    os.killpg(process.pid, stop)  # as a terminal does
    _, errors = process.communicate(timeout=120)
    if stop == signal.SIGINT:
        assert (process.returncode, errors, sandbox.processes()) == (130, "Interrupted.\n", [])
    wait_for(lambda: not sandbox.processes(), 60)
    assert not Path(scratch).exists()


@pytest.fixture
def flwr_run(sandbox, tmp_path):
    """Flower's own command in a checkout. It returns what the command printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = sandbox.environment | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "NO_PROXY": "127.0.0.1,localhost",
        "FLWR_HOME": str(tmp_path / "flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
    }
    litter = shutil.ignore_patterns(".*", "runs", "__pycache__")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=litter)

    def run(out, config, *arguments, app=checkout):
        config = f"rounds=2 clients=3 local-steps=3 {config} out='{out}'"
        command = [BIN / "flwr", "run", app, "--stream", "--run-config", config, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert "test p=0.0" in done.stdout, done.stdout + done.stderr
        return done.stdout

    return run


def test_flwr_run_works_offline_in_a_checkout_and_in_a_new_app(sandbox, flwr_run):
    common = "profile='cpu' report=false test-p=0"
    flwr_run("joined", f"{common} preset='joined' backbone='mlp' fedcausal.hidden=8")
    assert {"compressor", "causal"} < {name.split(".")[0] for name in weights_of("joined")}
    inline = quick_run(preset="joined", backbone="mlp", fedcausal={"hidden": 8})
    assert final_hash("joined") == final_hash(inline)

    nodes = "num-supernodes=7 client-resources-num-cpus=1 init-args-num-cpus=1"
    assert command("new", "1 My App").returncode == 0
    flwr_run("seven", f"{common} feduni.beta=2", "--federation-config", nodes, app="1 My App")
    assert final_hash("seven") == final_hash(quick_run(feduni={"beta": 2}))
    assert sandbox.requests == []


def devices_of(run):
    sites = json.loads(Path(run, "result.json").read_text())["sites"]
    return {site["device"] for site in sites.values()}


@pytest.mark.gpu
def test_the_sites_share_the_gpus_that_it_finds(sandbox):
    process = sandbox.start("--rounds", "3", "--set", "device=auto", "--out", "out")
    _, errors = process.communicate(timeout=600)
    assert (process.returncode, errors, devices_of("out")) == (0, "", {"cuda"})


@pytest.mark.gpu
def test_plain_flwr_run_names_the_flag_that_gives_the_sites_a_gpu(flwr_run):
    assert GPU_FLAG in flwr_run("without", "")
    assert GPU_FLAG not in flwr_run("with", "", *shlex.split(GPU_FLAG))
    assert (devices_of("without"), devices_of("with")) == ({"cpu"}, {"cuda"})
