"""A run's settings, rounds, result and report, in MLflow."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedcausal_app.common.events import warn_once
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.experiment.tensorboard import scalars_of
from fedcausal_app.stored.files import cache_folder, make_private_folder, read_json
from fedcausal_app.stored.run_folder import read_config, read_rounds

_ID = "fedcausal.run_id"  # the tag by which a resumed run finds its own
_ARTIFACTS = ("config.yaml", "result.json", "report.html")
# A tracking server that is down must not hold up the rounds for minutes.
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def check_installed() -> None:
    """Raise `InputError` if MLflow is not installed."""
    if not find_spec("mlflow"):
        raise InputError("'mlflow' needs its package. Run: pip install mlflow-skinny")


def update_mlflow(folder: Path, run_id: str, status: str = "RUNNING") -> None:
    """Send MLflow what it lacks of the run in `folder`. A failure is only a warning."""
    os.environ.update(_DEFAULTS | os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"})
    try:
        _update(folder, run_id, status)
    except Exception as error:  # each kind of store has errors of its own
        warn_once(f"MLflow was not updated ({one_line(error)[:200]}). The run's folder is whole.")


def _update(folder: Path, run_id: str, status: str) -> None:
    from mlflow.entities import Metric, Param, RunTag

    client, experiment = _connect()
    found = client.search_runs([experiment], f"tags.`{_ID}` = '{run_id}'")
    found = [run for run in found if run.data.tags.get("folder") == str(folder)]
    tags = {_ID: run_id, "folder": str(folder)}
    run = found[0] if found else client.create_run(experiment, tags=tags, run_name=folder.name)
    its_id, now, known = run.info.run_id, int(time.time() * 1000), run.data.params

    settings = {_key(k): str(v) for k, v in _leaves(read_config(folder) or {}, ".")}
    params = [Param(key, value) for key, value in settings.items() if key not in known]
    # MLflow never changes a parameter, and `resume` may.
    changed = [RunTag(f"resumed.{k}", v) for k, v in settings.items() if known.get(k, v) != v]
    logged = {metric.step for metric in client.get_metric_history(its_id, "time/seconds")}
    metrics = [
        Metric(_key(name), value, now, record["round"])
        for record in read_rounds(folder)
        if record["round"] not in logged
        for name, value in scalars_of(record).items()
    ]
    if status == "FINISHED":
        result = read_json(folder / "result.json")
        scores = _leaves({"tests": result["tests"], "kept": result["validation"] or {}}, "/")
        numbers = [(name, value) for name, value in scores if isinstance(value, int | float)]
        metrics += [Metric(_key(name), value, now, result["rounds"]) for name, value in numbers]
        for name in _ARTIFACTS:
            if (folder / name).exists():
                client.log_artifact(its_id, str(folder / name))
    client.log_batch(its_id, metrics, params, changed)
    if status == "RUNNING":
        client.update_run(its_id, status)
    else:
        client.set_terminated(its_id, status)


def _connect() -> tuple[Any, str]:
    """A client for the user's store, and the experiment's id."""
    from mlflow import MlflowClient

    make_private_folder(cache_folder())
    with FileLock(cache_folder() / "mlflow.lock"):  # a comparison's runs start together
        client = MlflowClient()
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return client, given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fedcausal")
        if experiment := client.get_experiment_by_name(name):
            return client, experiment.experiment_id
        # By default they would go below this process's folder, which may be a temporary one.
        database = client.tracking_uri.partition("sqlite:///")[2]
        artifacts = Path(database).absolute().with_name("mlruns").as_uri() if database else None
        return client, client.create_experiment(name, artifacts)


def _leaves(values: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}{separator}{k}", v) for k, v in _leaves(value, separator))
        elif value is not None:
            yield key, value


def _key(name: str) -> str:
    """A name in the characters that MLflow takes."""
    return re.sub(r"[^\w./ -]|\.(?=[./]|$)", "_", name)[:250]
