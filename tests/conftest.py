"""Fixtures for all tests.

Slow imports stand inside the fixtures, because pytest-xdist loads this file once more, before it
starts its workers.
"""

import gc
import os
import runpy
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import fedcausal_app

STARTUP = Path(__file__).parent / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))

USERS_ENVIRONMENT = dict(os.environ)

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The slowest first, so that no worker is left with them at the end."""

    def rank(item):
        if item.get_closest_marker("ray") or item.get_closest_marker("hub"):
            return 0
        return 1 if {"methods", "planning", "comparison", "report"} & {*item.path.parts} else 2

    items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()  # the imported modules hold no garbage


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    """No test reads the user's caches or reaches the network, but those marked `hub`."""
    import huggingface_hub.constants
    import torch

    home = tmp_path_factory.mktemp("home")
    os.environ.update(
        FEDCAUSAL_CACHE=str(home / "cache"),
        FEDCAUSAL_DATA=str(home / "data"),
        HF_HOME=str(home / "hf"),
        FEDCAUSAL_OFFLINE="1",
        HF_HUB_OFFLINE="1",
        FLWR_HOME=str(home / "flwr"),
        FLWR_TELEMETRY_ENABLED="0",
        FLWR_DISABLE_UPDATE_CHECK="1",
        RAY_ADDRESS="local",  # or Ray joins the cluster of this machine's last `ray start`
        PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)])),
    )
    # The hub's client read its variables when it was imported.
    huggingface_hub.constants.HF_HUB_CACHE = str(home / "hf" / "hub")
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _without_waiting_for_the_disk():
    """Only a power cut could show the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def _charts_without_files(request, monkeypatch):
    """Draw each chart, but save it as SVG and PDF, which is slow, only in tests marked `charts`."""
    from matplotlib.figure import Figure

    def render(chart):
        chart.draw(Figure().subplots())
        return {"svg": b""}

    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("fedcausal_app.report.charts.Chart.render", render)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def domains(tmp_path_factory):
    """Real handwritten digits in three styles. Tests that change it must take a copy."""
    from support import write_domains

    return write_domains(tmp_path_factory.mktemp("images") / "domains")


@pytest.fixture(scope="session")
def trained(domains, tmp_path_factory):
    """A finished FedUni run on `domains`, with `blue` held out."""
    from support import FOLDER_RUN

    out = tmp_path_factory.mktemp("trained") / "run"
    return fedcausal_app.run(**FOLDER_RUN | {"rounds": 8}, data=domains, out=out)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """A tiny CLIP that knows white digits by name. Tests that change it must take a copy."""
    from tiny_clip import write_tiny_clip

    return write_tiny_clip(tmp_path_factory.mktemp("clip") / "tiny clip")


@pytest.fixture(scope="session")
def hf_clip(clip, tmp_path_factory):
    """The same tiny CLIP, saved for transformers."""
    from tiny_clip import write_for_transformers

    return write_for_transformers(clip, tmp_path_factory.mktemp("clip") / "for transformers")


@pytest.fixture
def hub_environment():
    """For a process that may download a model, into the user's own Hugging Face cache."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return USERS_ENVIRONMENT | ours


@pytest.fixture
def on_clip(clip, domains):
    """Run on `domains` with the tiny CLIP, holding out `blue`."""
    from support import QUICK

    common = QUICK | {"data": domains, "target": "blue", "backbone": f"open_clip:local-dir:{clip}"}
    return lambda **settings: fedcausal_app.run(**common | settings)


@pytest.fixture
def succeed(capsys, monkeypatch):
    """Run a command that must succeed, in this process, and return its output."""
    from support import call_main

    def call(*arguments):
        status, output, errors = call_main(capsys, monkeypatch, *arguments)
        assert status == 0, errors
        return output

    return call


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def empty_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
