"""Which images a simulated run's model got right. A comparison's intervals are made from this."""

from pathlib import Path

from fedcausal_app.arrays import join, read_arrays, select, write_arrays
from fedcausal_app.clients.site import Host
from fedcausal_app.datasets import open_data
from fedcausal_app.evaluation.resampling import Answers
from fedcausal_app.experiment.resuming import stored_settings
from fedcausal_app.plan import make_plan
from fedcausal_app.storage import read_json

FILE = "answers.safetensors"
Scored = tuple[str, str]  # ("test", its name) or ("validation", a source)


def read_answers(folder: Path) -> dict[Scored, Answers]:
    """Of the finished run in `folder`. They are worked out the first time, and then kept there."""
    result, path = read_json(folder / "result.json"), folder / FILE
    prefix = result["selected_weights_sha256"]  # so that an extended run gets new ones
    if not (stored := select(read_arrays(path), prefix) if path.exists() else {}):
        answers = _predict(folder, result["classes"])
        stored = join({"/".join(key): one._asdict() for key, one in answers.items()})
        write_arrays(path, join({prefix: stored}), checked=True)
    found = {}
    for name in {key.rpartition("/")[0] for key in stored}:
        kind, _, owner = name.partition("/")
        found[kind, owner] = Answers(*(stored[f"{name}/{field}"] for field in Answers._fields))
    return found


def _predict(folder: Path, classes: list[str]) -> dict[Scored, Answers]:
    settings = stored_settings(folder, {})
    settings = settings.model_copy(update={"method": settings.algorithm})  # unpools the sources
    data, weights = open_data(settings), read_arrays(folder / "model" / "model.safetensors")
    host = Host(make_plan("", settings, False)[0], data, folder / "sites")
    answers: dict[Scored, Answers] = {}
    for site in data.targets:
        answers |= {("test", k): one for k, one in host.predict(site, classes, weights).items()}
    if not settings.is_private:
        for site in data.sources:
            if settings.alone in (None, site):
                answers["validation", site] = host.predict(site, classes, weights)["validation"]
    return answers
