"""Put together the report of a run, a comparison, or a model on a site's own images."""

import os
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from fedcausal_app.errors import InputError, one_line
from fedcausal_app.evaluation.headline import TITLES, leading_metric, score_interval
from fedcausal_app.evaluation.tables import describe_kept, percent
from fedcausal_app.events import tell
from fedcausal_app.experiment import examining
from fedcausal_app.inference.model import Model
from fedcausal_app.report import findings, training_curves
from fedcausal_app.report.comparing import comparison_page
from fedcausal_app.report.headline import facts_of
from fedcausal_app.report.page import Fact, Page, Section, is_report, write_page
from fedcausal_app.report.stored import StoredRun
from fedcausal_app.run_folder import warnings_of_faults
from fedcausal_app.settings.schema import AT_SITES
from fedcausal_app.storage import damaged
from fedcausal_app.trust import UntrustedCodeError, check_code_of

_IMAGES = "Images"
_SHOWS_IMAGES = "These figures show real images. Share this page only with those who may see them."
_AT_A_SITE = "A site can draw these for itself with: fedcausal report MODEL --images FOLDER"


def report_during_run(folder: Path) -> None:
    """Without the figures that need a frozen encoder, which the run has long released."""
    path = _checked(folder / "report.html")
    write_page(
        _run_page(StoredRun.read(folder), None, None, may_load_encoder=False, trust_code=False),
        path,
    )


def report_on(
    folder: Path,
    out: Path | None = None,
    images: Path | None = None,
    baseline: Path | None = None,
    backbone: str | None = None,
    trust_code: bool = False,
) -> Path:
    # A site's own page goes beside no run's files, so that it is not sent on with them.
    path = _checked(out or (Path("site-report.html") if images else folder / "report.html"))
    if baseline and (images or (folder / "comparison.json").exists()):
        raise InputError("--baseline goes with one run's report. Leave it out.")
    try:
        if images:
            page = _site_page(Model(folder, backbone=backbone, trust_code=trust_code), images)
        elif (folder / "comparison.json").exists():
            page = comparison_page(folder)
        else:
            other = StoredRun.read(baseline) if baseline else None
            run = StoredRun.read(folder)
            page = _run_page(run, other, backbone, may_load_encoder=True, trust_code=trust_code)
    except (AttributeError, KeyError, StopIteration, TypeError) as error:
        raise damaged(folder, error) from error
    write_page(page, path)
    return path


def _checked(path: Path) -> Path:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is no name for a page. End --out with .html.")
    for one in (path, path.with_suffix(".json")):
        if os.path.lexists(one) and not is_report(one):
            raise InputError(f"{one} exists, and is not a report of ours. Give another --out.")
    return path


def report_quietly(write: Callable[[Path], object], folder: Path) -> None:
    """At the end of a run or a comparison, whose own files are whole whatever happens here."""
    try:
        write(folder)
    except Exception as error:
        tell("warning", f"There is no report ({one_line(error)}). Try `fedcausal report`.")


def _run_page(
    run: StoredRun,
    baseline: StoredRun | None,
    backbone: str | None,
    may_load_encoder: bool,
    trust_code: bool,
) -> Page:
    settings, result = run.settings, run.result
    sources = sum(site["role"] == "source" for site in run.sites.values())
    summary = f"{sources} training site(s), {'frozen ' * bool(settings.frozen)}{settings.backbone}"
    summary += f", {describe_kept(result)}" if result else ""
    summary += f", seed {settings.seed}" + ", secure aggregation" * settings.secure_aggregation
    warnings = result["warnings"] if result else [run.error, *warnings_of_faults(run.records)]
    facts, groups = list(facts_of(run, baseline)), dict(findings.groups_of(run.analysis))
    images = Section(_IMAGES)
    if "alone" in result:
        images.note = "Each site's run lies in alone/, and fedcausal report gives it its own page."
    elif result and (settings.sites or settings.data == AT_SITES or settings.is_private):
        images.note = f"No image leaves a site. {_AT_A_SITE}"
    elif result and settings.frozen and not may_load_encoder:
        images.note = "The command fedcausal report adds these figures, and the shortcut score."
    elif result and (settings.frozen or settings.report_images):
        try:
            check_code_of(settings, run.folder, trust_code)
            model = Model(run.folder, backbone=backbone, trust_code=trust_code)
            name, split = examining.simulated_images(run, model)
            if settings.frozen and name in groups:
                groups[name] = {
                    **groups[name],
                    "shortcut": examining.analyse(model, split)["shortcut"],
                }
            if settings.report_images:
                images = Section(
                    _IMAGES, examining.pictures(model, split, name), note=_SHOWS_IMAGES
                )
        except UntrustedCodeError:
            raise
        except InputError as error:
            images.note = f"The images or the encoder are not at hand. {error}"
    sections = [
        training_curves.scores_section(run),
        training_curves.training_section(run),
        findings.errors_section(groups, result.get("classes", [])),
        findings.causes_section(groups, run.analysis),
        images,
    ]
    title = f"{settings.method} on {run.data_name}"
    return Page(title, f"{summary}.", facts, list(filter(None, warnings)), sections)


def _site_page(model: Model, folder: Path) -> Page:
    name, split = folder.resolve().name, examining.own_images(folder, model)
    found = examining.analyse(model, split)
    hits, counts = found["hits"], found["counts"]
    recalls = [right / count for right, count in zip(hits, counts, strict=True) if count]
    scores = {"accuracy": sum(hits) / len(split), "balanced_accuracy": fmean(recalls)}
    metric = leading_metric([counts])
    low, high = score_interval(scores | {"count": len(split)}, metric, counts)
    fact = Fact(
        f"{TITLES[metric]} here" + ", adapted" * model.adapt,
        percent(scores[metric]),
        f"95% interval {percent(low)} to {percent(high)}",
    )
    sections = [
        findings.errors_section({name: found}, model.classes),
        findings.causes_section({name: found}, {}),
        Section(_IMAGES, examining.pictures(model, split, name), note=_SHOWS_IMAGES),
    ]
    summary = f"{len(split):,} images. Any that the model trained on flatter it."
    return Page(f"The model on {name}", summary, [fact], model.skipped, sections)
