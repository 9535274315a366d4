"""Put together the report of a run, a comparison, or a model on a site's own images."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedcausal_app.common.events import tell
from fedcausal_app.common.hardware import using_threads
from fedcausal_app.common.names import without_example
from fedcausal_app.datasets import SiteData, Split
from fedcausal_app.diagnostics.images import make_pictures
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.evaluation.headline import TITLES, leading_metric, with_interval
from fedcausal_app.evaluation.runs import StoredRun
from fedcausal_app.evaluation.tables import describe_backbone, describe_kept, percent
from fedcausal_app.experiment import examining
from fedcausal_app.inference.model import Model
from fedcausal_app.report import findings, training_curves
from fedcausal_app.report.comparing import comparison_page
from fedcausal_app.report.headline import describe_interval, facts_of
from fedcausal_app.report.image_figures import images_section
from fedcausal_app.report.page import Fact, Page, Section, is_report, write_page
from fedcausal_app.settings.schema import AT_SITES, Settings
from fedcausal_app.settings.trust import UntrustedCodeError, check_code_of
from fedcausal_app.stored.files import damaged, write_json
from fedcausal_app.stored.run_folder import warnings_of_faults

_AT_A_SITE = "A site can draw these for itself with: fedcausal report MODEL --images FOLDER"


def report_during_run(folder: Path) -> None:
    """Write a run's own report. It lacks the figures that would load a frozen encoder again."""
    path = _checked(folder / "report.html")
    write_page(_run_page(StoredRun.read(folder), may_load_encoder=False), path)


def report_on(
    folder: Path,
    out: Path | None = None,
    images: Path | None = None,
    baseline: Path | None = None,
    backbone: str | None = None,
    trust_code: bool = False,
    pictures: bool = False,
    reading: Mapping[str, Any] | None = None,
) -> Path:
    """Write the report of the run or comparison in `folder`, and return the page's path.

    With `images`, it is the report of the folder's model on those images, which the settings in
    `reading` list. With `pictures`, a run's report shows some of its images.
    """
    # A site's page shows its images, so it stays out of the run's folder, which may be shared.
    path = _checked(out or (Path("site-report.html") if images else folder / "report.html"))
    if baseline and (images or (folder / "comparison.json").exists()):
        raise InputError("--baseline goes with one run's report. Leave it out.")
    try:
        if images:
            model = Model(folder, backbone=backbone, trust_code=trust_code, **reading or {})
            split = examining.own_images(images, model)
            found = examining.analyse(model, split)
            page = _site_page(model, images.resolve().name, split, found, pictures=True)
        elif (folder / "comparison.json").exists():
            page = comparison_page(folder)
        else:
            other = StoredRun.read(baseline) if baseline else None
            page = _run_page(StoredRun.read(folder), other, backbone, trust_code, pictures)
    except (AttributeError, KeyError, StopIteration, TypeError) as error:
        raise damaged(folder, error) from error
    write_page(page, path)
    return path


def report_at_site(folder: Path, data: SiteData, settings: Settings) -> None:
    """Write a site's own `scores.json` and report, for the model that it received in `folder`."""
    with using_threads(settings.threads):
        model = Model(folder, settings.device, adapt=False)
        name = "validation" if "validation" in data.splits else next(iter(data.splits))
        split = data.splits[name].without_copies().relabel(data.classes, model.classes)
        found = examining.analyse(model, split)
        # Under differential privacy a source's validation images train too.
        kind = "test" if name != "validation" else "training" if settings.dp else name
        write_json(folder / "scores.json", {"images": kind, "scores": found["scores"]})
        page = _site_page(model, f"this site's {kind} images", split, found, settings.report_images)
    write_page(page, folder / "report.html")


def _checked(path: Path) -> Path:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is no name for a page. End --out with .html.")
    for one in (path, path.with_suffix(".json")):
        if os.path.lexists(one) and not is_report(one):
            raise InputError(f"{one} exists, and is not a report of ours. Give another --out.")
    return path


def report_quietly(write: Callable[[Path], object], folder: Path) -> None:
    """Call `write(folder)`, and only warn if it fails. A report must not fail a finished run."""
    try:
        write(folder)
    except Exception as error:
        tell("warning", f"There is no report ({one_line(error)}). Try `fedcausal report`.")


def _run_page(
    run: StoredRun,
    baseline: StoredRun | None = None,
    backbone: str | None = None,
    trust_code: bool = False,
    pictures: bool = False,
    may_load_encoder: bool = True,
) -> Page:
    settings, result = run.settings, run.result
    warnings = result["warnings"] if result else [run.error, *warnings_of_faults(run.records)]
    facts = facts_of(run, baseline)
    groups = findings.groups_of(run.analysis)
    images, pictures = Section("Images"), pictures or settings.report_images
    images.note = "fedcausal report RUN --pictures adds some of the images."
    if "alone" in result:
        images.note = "Each site's run lies in alone/, and fedcausal report gives it its own page."
    elif result and (settings.sites or settings.data == AT_SITES or settings.is_private):
        images.note = f"No image leaves a site. {_AT_A_SITE}"
    elif result and settings.frozen and not may_load_encoder:
        images.note = "fedcausal report RUN adds the shortcut score, and --pictures some images."
    elif result and (settings.frozen or pictures):
        try:
            check_code_of(settings, run.folder, trust_code)
            model = Model(run.folder, backbone=backbone, trust_code=trust_code)
            name, split = examining.simulated_images(run, model)
            if settings.frozen and name in groups:  # the run had only cached features
                groups[name]["shortcut"] = examining.analyse(model, split)["shortcut"]
            if pictures:
                made = make_pictures(model.network, model.views, split)
                images = images_section(made, name, model.classes)
        except UntrustedCodeError:
            raise
        except InputError as error:
            images.note = (
                f"The images or the encoder are not at hand. {without_example(str(error))}"
            )
    sections = [
        training_curves.scores_section(run),
        training_curves.training_section(run),
        findings.errors_section(groups, result.get("classes", [])),
        findings.causes_section(groups, run.analysis),
        images,
    ]
    data = "the sites' own images" if settings.data == AT_SITES else Path(settings.data).name
    title = f"{settings.method} on {data}"
    return Page(title, _summary(run), facts, list(filter(None, warnings)), sections)


def _summary(run: StoredRun) -> str:
    settings = run.settings
    sources = sum(site["role"] == "source" for site in run.sites.values())
    parts = [
        f"{sources} training site(s)",
        describe_backbone(settings.backbone, settings.trained_part),
        describe_kept(run.result) if run.result else None,
        f"seed {settings.seed}",
        "secure aggregation" if settings.secure_aggregation else None,
    ]
    decisions = run.result.get("decisions", []) if run.result else []
    chosen = f" The sources chose {' '.join(decisions)}" if decisions else ""
    return f"{', '.join(filter(None, parts))}.{chosen}"


def _site_page(
    model: Model, name: str, split: Split, found: dict[str, Any], pictures: bool
) -> Page:
    metric = leading_metric([found["counts"]])
    label = f"{TITLES[metric]} here, adapted" if found["adapted"] else f"{TITLES[metric]} here"
    score = with_interval(found["scores"], metric, found["counts"])
    fact = Fact(label, percent(score.value), describe_interval(score))
    sections = [
        findings.errors_section({name: found}, model.classes),
        findings.causes_section({name: found}, {}),
    ]
    if pictures:
        made = make_pictures(model.network, model.views, split)
        sections.append(images_section(made, name, model.classes))
    summary = f"{len(split):,} images."
    if not model.seen_folder:
        summary += " If the model trained on any of them, it scores too high."
    return Page(f"The model on {name}", summary, [fact], model.skipped, sections)
