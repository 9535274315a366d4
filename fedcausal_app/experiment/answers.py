"""Which images a simulated run's model got right. A comparison's intervals are made from this."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedcausal_app.clients.simulated import simulated_runtime
from fedcausal_app.common.arrays import Arrays, join, select
from fedcausal_app.errors import DamagedFileError
from fedcausal_app.evaluation.intervals import Answers
from fedcausal_app.experiment.checkpoint import load_origin
from fedcausal_app.experiment.resume import stored_settings
from fedcausal_app.inference.model_files import read_description
from fedcausal_app.methods import registry
from fedcausal_app.planning.plan import Plan, with_backbone
from fedcausal_app.stored.arrays import read_arrays, write_arrays
from fedcausal_app.stored.result import read_result

FILE = "answers.safetensors"
Scored = tuple[str, str]  # ("test", its name) or ("validation", a source)


def read_answers(folder: Path) -> dict[Scored, Answers]:
    """The answers of the finished run in `folder`. They are computed once, and then kept there."""
    result, path, stored = read_result(folder), folder / FILE, Arrays()
    prefix = result["selected_weights_sha256"]  # so that an extended run gets new ones
    with suppress(DamagedFileError):  # absent too
        stored = select(read_arrays(path), prefix)
    if not stored:
        answers = _predict(folder, result["classes"])
        stored = join({"/".join(key): scored._asdict() for key, scored in answers.items()})
        write_arrays(path, join({prefix: stored}), checked=True)
    by_split = {}
    for name in {key.rpartition("/")[0] for key in stored}:
        kind, _, owner = name.partition("/")
        by_split[kind, owner] = Answers(*(stored[f"{name}/{field}"] for field in Answers._fields))
    return by_split


def _predict(folder: Path, classes: list[str]) -> dict[Scored, Answers]:
    settings = stored_settings(folder, {})
    settings = settings.model_copy(update={"method": settings.algorithm})  # unpools the sources
    origin = load_origin(folder / "checkpoint")
    spec = read_description(folder / "model" / "model.json")
    plan = Plan(registry.create(settings).settings, origin.run_id or "", spec.preprocessing)
    plan = replace(plan, image_tower_only=spec.image_tower_only)
    runtime = simulated_runtime(with_backbone(plan)[0])
    weights = read_arrays(folder / "model" / "model.safetensors")

    def predict(site: str) -> dict[str, Answers]:
        known = (origin.sites or {}).get(site)
        return runtime.predict(site, classes, weights, known.fingerprint if known else None)

    answers: dict[Scored, Answers] = {}
    for site in runtime.data.targets:
        answers |= {("test", name): scored for name, scored in predict(site).items()}
    if not settings.is_private:
        for site in runtime.data.sources:
            if settings.alone in (None, site):
                answers["validation", site] = predict(site)["validation"]
    return answers
