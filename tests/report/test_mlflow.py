"""MLflow, against a real store on disk."""

from pathlib import Path

import pytest
from support import quick_run

import fedcausal_app
from fedcausal_app._flower.environment import flower_environment


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('store.db').absolute()}")
    from mlflow import MlflowClient

    return MlflowClient()


def test_a_resumed_run_is_one_run_with_each_round_once(store):
    run = fedcausal_app.resume(quick_run(mlflow=True, rounds=1, report=True), rounds=2)
    (logged,) = store.search_runs([store.get_experiment_by_name("fedcausal").experiment_id])
    assert (logged.info.status, logged.data.params["method"]) == ("FINISHED", run.result["method"])
    assert (logged.data.params["rounds"], logged.data.tags["resumed.rounds"]) == ("1", "2")
    history = store.get_metric_history(logged.info.run_id, "validation/accuracy")
    assert [metric.step for metric in history] == [1, 2]
    assert logged.data.metrics["tests/p_0.9/accuracy"] == run.result["tests"]["p=0.9"]["accuracy"]
    (page,) = Path("mlruns").rglob("report.html")
    assert page.read_bytes() == (run.folder / "report.html").read_bytes()


def test_a_broken_store_costs_no_run(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://store")
    assert quick_run(mlflow=True, rounds=1).result["selected_round"] == 1


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("", "sqlite:///{}/mlflow.db"),
        ("sqlite:///a.db", "sqlite:///{}/a.db"),
        ("logs", "{}/logs"),
        *((uri, uri) for uri in ("http://127.0.0.1:5000", "file:///logs", "databricks")),
    ],
)
def test_flowers_processes_find_the_users_store(given, passed, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", given)
    assert flower_environment()["MLFLOW_TRACKING_URI"] == passed.format(Path.cwd())
