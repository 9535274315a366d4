"""The Python interface. Imports wait until a call, so that importing the package is quick."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcausal_app.common.events import EventSink, emit, listening, tell
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.stored.files import check_not_input, free_path, user_path

if TYPE_CHECKING:
    from fedcausal_app.comparison.comparer import Comparison
    from fedcausal_app.experiment.folder import Run
    from fedcausal_app.inference.drift import Drift
    from fedcausal_app.inference.model import Model
    from fedcausal_app.inference.scores import Evaluation


def run(
    *, dry_run: bool = False, progress: bool = True, trust_code: bool = False, **settings: Any
) -> Run:
    """Train, select and test, as `fedcausal run` does.

    Args:
        dry_run: Only print the plan and its reasons.
        progress: Print the plan, the progress and the result.
        trust_code: Let a stored `config` name a method in its own run's folder.
        settings: Any setting, with `_` for `-`, as in `batch_size=16`. A method's own go in a dict,
            as in `feduni={"beta": 0.5}`. `data` may also be a dataset of (image, label), or a dict
            of one for each site.

    Raises:
        InputError: For bad input, before any training.
        RunError: If the run fails.
    """
    from fedcausal_app.planning.resolve import resolve

    # First, so that a typo fails before the slow imports.
    resolved = resolve(settings, trust_code=trust_code)

    from fedcausal_app.engines import launch, show_plan
    from fedcausal_app.experiment.folder import Run

    with _progress(progress) as sink:
        (show_plan if dry_run else launch)(resolved, sink)
    return Run(Path(resolved.out))


def resume(
    run: str | os.PathLike[str], *, progress: bool = True, trust_code: bool = False, **changes: Any
) -> Run:
    """Go on with a stopped run, as `fedcausal resume` does.

    `run` is its folder. `changes` are settings that leave its course alone, or more `rounds`.
    """
    from fedcausal_app.engines import resume_run
    from fedcausal_app.experiment.folder import Run
    from fedcausal_app.settings.layers import gather

    folder = Path(os.path.abspath(user_path(run)))
    with _progress(progress) as sink:
        resume_run(folder, gather(changes), sink, trust_code)
    return Run(folder)


def update(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    add: Any = (),
    remove: Any = (),
    reveal: bool = False,
    progress: bool = True,
    trust_code: bool = False,
    **changes: Any,
) -> Run:
    """Write a new run that sites have joined or left, as `fedcausal update` does.

    Args:
        run: The old run's folder, which stays as it is.
        out: The new run's folder.
        add: The names of sites that join.
        remove: The names of sites whose data must not be in the new model.
        reveal: Allow one site alone to change a secure run, which shows the server its sums.
        changes: Settings that differ from the old run's.
    """
    from fedcausal_app.settings.layers import gather
    from fedcausal_app.settings.values import split_commas

    joining, leaving = split_commas(add or ()), split_commas(remove or ())
    if not (joining or leaving):
        raise InputError("Name a site, with --add or --remove.")
    old, new = (Path(os.path.abspath(user_path(path))) for path in (run, out))
    if new.is_relative_to(old):
        raise InputError(f"The old run stays as it is. Give an --out outside {old}.")

    from fedcausal_app.engines import update_run
    from fedcausal_app.experiment.folder import Run
    from fedcausal_app.experiment.orders import UpdateOrder
    from fedcausal_app.planning.resolve import with_exported_data

    changes = gather(with_exported_data(changes) | {"out": new})
    order = UpdateOrder(str(old), joining, leaving, changes, trust_code, reveal)
    with _progress(progress) as sink:
        update_run(order, sink)
    return Run(new)


def compare(
    *,
    methods: Any = None,
    target: Any = None,
    seeds: Any = None,
    grid: Any = None,
    sweep: Any = None,
    tune_on: str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    dry_run: bool = False,
    progress: bool = True,
    trust_code: bool = False,
    **settings: Any,
) -> Comparison:
    """Compare methods, as `fedcausal compare` does. A run that fails is counted in `failed`.

    Args:
        methods: The table's rows, such as `["fedavg", "feduni"]`.
        target: The sites to hold out in turn, or `each`.
        seeds: The seeds of each row.
        grid: Values to tune on source validation, such as `{"lr": [1e-3, 1e-2]}`.
        sweep: Values that each get a row, in the same form.
        tune_on: Whether the grid runs on the `first-seed` or on `all-seeds`.
        recipe: A shipped recipe's name, or a YAML file. The other arguments override it.
        out: The comparison's folder. Runs that are in it already are not done again.
        jobs: How many runs to do at once.
        dry_run: Only print the runs and their expected time.
        settings: Those of every run, as for `run`.
    """
    from fedcausal_app.comparison.recipe import Recipe, parse_recipe, read_recipes
    from fedcausal_app.planning.resolve import with_exported_data
    from fedcausal_app.settings import new_run_folder
    from fedcausal_app.settings.layers import gather
    from fedcausal_app.settings.trust import check_config

    common = gather(with_exported_data(settings))
    if config := settings.get("config"):
        check_config(config, settings | {"method": methods or recipe}, trust_code)
    # One run's config.yaml can then serve as the base of a comparison.
    of_one_run = {key: common.pop(key, None) for key in ("method", "target", "seed", "out")}
    values = {"methods": methods or of_one_run["method"], "targets": target or of_one_run["target"]}
    values |= {"seeds": of_one_run["seed"] if seeds is None else seeds, "settings": common}
    given = parse_recipe(values | {"grid": grid, "sweep": sweep, "tune-on": tune_on})
    recipes = read_recipes(os.fspath(recipe)) if recipe else [Recipe()]
    folder = Path(os.path.abspath(user_path(out or of_one_run["out"] or new_run_folder("compare"))))

    from fedcausal_app.comparison.comparer import Comparer, Comparison

    with _progress(progress) as sink:
        with listening(sink):
            comparer = Comparer(recipes, given, folder, jobs, dry_run)
        if not dry_run:
            return comparer.run(sink)
        comparer.preview(sink)
        return Comparison(folder)


def inspect(
    data: Any = None,
    html: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    save: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Count and check a dataset's images, and return what `fedcausal inspect --json` prints.

    `html` names a file for a page that shows them as a run with these settings would see them.
    `save` names one for the settings that read them so. `overwrite` replaces either file.
    With a deployment as `engine` in place of `data`, its sites count their own.
    """
    if data is None:
        return _census(settings, html or save)
    from fedcausal_app.datasets import read_collection
    from fedcausal_app.datasets.inspection import Inspection
    from fedcausal_app.planning.resolve import given_settings, with_exported_data
    from fedcausal_app.stored.yaml_files import write_yaml

    page = free_path(html, overwrite, "--html") if html else None
    config = free_path(save, overwrite, "--save") if save else None
    flags = with_exported_data(settings | {"data": data})
    given = given_settings(flags)
    collection = read_collection(given)
    for flag, out in (("--html", page), ("--save", config)):
        if out:
            named = filter(None, [given.data, settings.get("config")])
            check_not_input(out, [*named, *collection.files()], flag)
    inspection = Inspection(collection, given)
    summary = inspection.summary()
    if config:
        write_yaml(config, inspection.worked_out(summary["verdict"]["ready"]))
    if page:
        from fedcausal_app.experiment.preview import write_preview

        write_preview(inspection, summary, flags, page)
    return summary


def _census(flags: dict[str, Any], html: object) -> dict[str, Any]:
    from fedcausal_app.deployment.connection import find_connection
    from fedcausal_app.settings.layers import gather
    from fedcausal_app.settings.schema import LOCAL_ENGINES

    given = gather(flags)
    if html or given.get("engine", "ray") in LOCAL_ENGINES:
        raise InputError(
            "Name the data to inspect, or a deployment in --engine with no file to write."
        )
    connection = find_connection(given["engine"])

    from fedcausal_app.engines.remote import count_remotely
    from fedcausal_app.planning.resolve import given_settings

    no_model = {"method": "fedavg", "backbone": "auto", "tune": "auto"}
    return count_remotely(connection, given_settings(given | no_model), emit)


def status(engine: str | os.PathLike[str]) -> dict[str, Any]:
    """A deployment's latest run and each site's state, as `fedcausal status --json` prints them."""
    from fedcausal_app.deployment.control import read_status

    return read_status(os.fspath(engine))


def _progress(is_shown: bool) -> AbstractContextManager[EventSink]:
    from fedcausal_app.experiment.progress import showing

    return showing() if is_shown else nullcontext(lambda event: None)


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    adapt: bool | None = None,
    backbone: str | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Model:
    """Load the model of a finished run, from the run's folder, its `model/`, or `hf:ORG/NAME`.

    Args:
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        adapt: Whether each call of `predict` adapts to its images. Unset: as in the run.
        backbone: The same encoder in another place, such as `hf:local-dir:PATH`.
        trust_code: Allow importing a user's method from the model's own folder.
        settings: How images are found and read, such as `window`, `labels` and `columns`.
    """
    from fedcausal_app.inference.model import Model

    return Model(path, device, adapt, backbone, trust_code, **settings)


def evaluate(
    model: str | os.PathLike[str],
    data: Any = None,
    device: str = "auto",
    adapt: bool | None = None,
    backbone: str | None = None,
    trust_code: bool = False,
    *,
    by: str | Sequence[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    engine: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a model on labelled images, and return what `fedcausal evaluate --json` prints.

    Args:
        data: A `<class>/<image>` folder, a label file or a dataset.
        by: Columns of a label file, whose subgroups are scored too.
        html: A file for a page that shows the errors as pictures. `overwrite` replaces it.
        engine: A deployment, in place of `data`. Each of its sites then scores the model on its own
            images, and `settings` may name `sites` and the timeouts. The rest are as for `load`.
    """
    if engine:
        if data is not None or by or html or adapt or backbone:
            raise InputError(
                "With --engine, each site scores its own images, and only counts leave. Leave out "
                "the images, --by, --html, --adapt and --backbone, or use them at a site."
            )
        return _evaluate_at_sites(model, os.fspath(engine), settings)
    if data is None:
        raise InputError("Name labelled images to score the model on, or a deployment in --engine.")
    page = free_path(html, overwrite, "--html") if html else None
    loaded = load(model, device, adapt, backbone, trust_code, **settings)
    if not page:
        return loaded.evaluate(data, by or ())
    from fedcausal_app.experiment.error_page import evaluate_with_page

    return evaluate_with_page(loaded, data, by or (), page)


def _evaluate_at_sites(
    model: str | os.PathLike[str], engine: str, flags: dict[str, Any]
) -> Evaluation:
    from fedcausal_app.deployment.connection import find_connection
    from fedcausal_app.settings import Settings
    from fedcausal_app.settings.layers import absolute_model, gather
    from fedcausal_app.settings.schema import AT_SITES, LOCAL_ENGINES

    if engine in LOCAL_ENGINES:
        raise InputError(f"--engine {engine} has no sites. Give a deployment, or labelled images.")
    given, valid = gather(flags), ["sites", "connect-timeout", "round-timeout"]
    if strays := given.keys() - set(valid):
        raise unknown("setting for --engine", min(strays), valid)
    settings = Settings.from_flat(given | {"method": "fedavg", "data": AT_SITES})
    connection, path = find_connection(engine), Path(absolute_model(model))

    from fedcausal_app.engines.remote import evaluate_remotely
    from fedcausal_app.inference.scores import SiteEvaluations

    return SiteEvaluations.of(evaluate_remotely(connection, path, settings, emit))


def calibrate(
    model: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    shares: Mapping[str, float] | str | None = None,
    positive: str | None = None,
    sensitivity: float | None = None,
    confidence: float = 0.95,
    coverage: float | None = None,
    seed: int = 0,
    device: str = "auto",
    backbone: str | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Model:
    """Fit a copy of a model to a new site's images, as `fedcausal calibrate` does.

    Args:
        data: The site's images, as for `evaluate`, but some or all may have no label. The model
            must not have trained on them.
        out: A new folder for the copy.
        shares: Each class's expected share of the site's images, such as `{"a": 0.9, "b": 0.1}`.
        positive: The class that `sensitivity` is about. For a multi-label model, findings between
            commas. Unset: each that has enough positives.
        sensitivity: The share of that class's images to find, at least.
        confidence: The probability with which that holds.
        coverage: The share of images whose `set` is to hold their true class.
        seed: Splits the images between fitting and thresholds. The rest are as for `load`.
    """
    from fedcausal_app.inference.goals import Goals

    goals = Goals.parse(
        {"positive": positive, "sensitivity": sensitivity, "confidence": confidence}
        | {"coverage": coverage, "seed": seed, "shares": shares}
    )
    from fedcausal_app.inference.calibrated_model import check_out, write_calibrated

    check_out(folder := user_path(out), user_path(model))
    write_calibrated(
        load(model, device, False, backbone, trust_code, **settings), data, folder, goals
    )
    return load(folder, device, trust_code=trust_code, **settings)


def monitor(
    model: str | os.PathLike[str],
    images: Any,
    device: str = "auto",
    backbone: str | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Drift:
    """Test unlabelled images for drift, and return what `fedcausal monitor --json` prints.

    `images` are as for `Model.predict`, and the rest as for `load`.
    """
    from fedcausal_app.inference.drift import find_drift

    return find_drift(load(model, device, False, backbone, trust_code, **settings), images)


def serve(
    model: str | os.PathLike[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    device: str = "auto",
    backbone: str | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> None:
    """Serve a model over HTTP until the process is interrupted, as `fedcausal serve` does.

    `token` is the bearer token that clients must send. The arguments after it are as for `load`.
    """
    from fedcausal_app.inference.serving import server

    loader = partial(load, model, device, None, backbone, trust_code, **settings)
    server.serve(loader, host, port, token)


def label(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    count: int = 30,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    backbone: str | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> None:
    """Serve a page for labelling until the process is interrupted, as `fedcausal label` does.

    Args:
        folder: A site's images.
        out: The CSV file for the answers. One that an earlier call began is continued.
        count: How many images are to get a label. The rest are as for `serve`.
    """
    from fedcausal_app.inference.serving import server

    if not (images := user_path(folder)).is_dir():
        raise InputError(f"There is no folder {folder}. Give the one with the site's images.")
    if (file := user_path(out)).suffix.lower() != ".csv" or count < 1:
        raise InputError("Give an --out that ends in .csv, and a --count of 1 or more.")
    words = "fedcausal", "calibrate", os.fspath(model), os.fspath(out), "--out", "site-model"
    pairs = [word for pair in settings.get("set") or () for word in ("--set", pair)]
    command = shlex.join([*words, *pairs])

    def create(token: str | None) -> Any:
        from fedcausal_app.inference.labelling import Labelling
        from fedcausal_app.inference.serving.label_routes import create_app

        loaded = load(model, "cpu", False, backbone, trust_code, **settings)
        labelling = Labelling(loaded, images, file, count)
        tell("note", f"{labelling.labelled} of {count} are labelled. Afterwards: {command}")
        return create_app(labelling, command, token)

    server.listen(create, host, port, token)


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overwrite: bool = False,
    backbone: str | None = None,
    trust_code: bool = False,
    format: str = "onnx",
) -> Path:
    """Write a model to `out`, as `fedcausal export` does.

    Args:
        overwrite: Replace an ONNX file.
        format: `onnx` for a file, or `hub` for a folder that the Hugging Face hub takes.
    """
    if format.lower() == "hub":
        from fedcausal_app.inference.hub_export import export_for_hub

        export_for_hub(user_path(model), user_path(out), backbone, trust_code)
        return user_path(out)
    if format.lower() != "onnx":
        raise unknown("format", format, ["onnx", "hub"])
    path = free_path(out, overwrite)
    from fedcausal_app.inference.export import export_onnx

    export_onnx(model, path, backbone, trust_code)
    return path


def write_report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    images: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    backbone: str | None = None,
    trust_code: bool = False,
    pictures: bool = False,
    **settings: Any,
) -> Path:
    """Write the report of a run or a comparison, as `fedcausal report` does.

    Args:
        out: The page's path. Unset: `report.html` in the folder.
        images: Labelled images. The page is then of the folder's model on those.
        baseline: Another run, to set beside this one.
        pictures: Show some of the run's images. The rest are as for `load`.
    """
    from fedcausal_app.experiment.reports import report_on

    page, site_images, other = (
        user_path(path) if path else None for path in (out, images, baseline)
    )
    return report_on(
        user_path(folder), page, site_images, other, backbone, trust_code, pictures, settings
    )
