"""Put together the report of a run, a comparison, or a model on a site's own images."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcausal_app.clients.state import fingerprint
from fedcausal_app.common.events import tell
from fedcausal_app.common.hardware import using_threads
from fedcausal_app.common.names import counted, unit_of, without_example
from fedcausal_app.datasets import SiteData, Split, open_data
from fedcausal_app.datasets.cache.images import decode_all
from fedcausal_app.diagnostics.analysis import summarise
from fedcausal_app.diagnostics.examination import Examination, subsample
from fedcausal_app.diagnostics.images import MOST_EXAMINED, make_pictures
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.evaluation.headline import TITLES, is_multi_label, leading_metric, with_interval
from fedcausal_app.evaluation.metrics import effective_counts, score
from fedcausal_app.evaluation.multi_label import score_test
from fedcausal_app.evaluation.runs import FinishedRun, StoredRun, read_failure, read_run
from fedcausal_app.evaluation.tables import describe_backbone, describe_kept, percent
from fedcausal_app.experiment.checkpoint import load_origin
from fedcausal_app.inference.model import Model
from fedcausal_app.inference.track_record import score_of, write_scores
from fedcausal_app.report import findings, multi_label
from fedcausal_app.report.comparison import comparison_page
from fedcausal_app.report.page import Fact, Page, Section, Verdict, is_report, write_page
from fedcausal_app.report.run import (
    describe_interval,
    facts_of,
    progress_facts,
    scores_section,
    training_section,
)
from fedcausal_app.report.verdict import describe_errors, verdict_of, verdict_of_unfinished
from fedcausal_app.settings.schema import AT_SITES, Settings
from fedcausal_app.settings.trust import UntrustedCodeError, check_code_of
from fedcausal_app.stored.files import damaged, write_json
from fedcausal_app.stored.run_folder import warnings_of_faults

_HEAT_MAPS = "fedcausal predict RUN CASES --heat-maps FOLDER shows where the model looks."


def report_during_run(folder: Path) -> None:
    """Write a run's own report. It lacks the figures that would load a frozen encoder again."""
    path = _checked(folder / "report.html")
    write_page(_run_page(read_run(folder), may_load_encoder=False), path)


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
            split = _labelled_images(images, model)
            analysis = _analyse(model, split)
            page = _site_page(model, images.resolve().name, split, analysis, pictures=True)
        elif (folder / "comparison.json").exists():
            page = comparison_page(folder)
        else:
            other = read_run(baseline) if baseline else None
            page = _run_page(read_run(folder), other, backbone, trust_code, pictures)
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
        analysis = _analyse(model, split)
        # Under differential privacy a source's validation images train too.
        kind = "test" if name != "validation" else "training" if settings.dp else name
        write_json(folder / "scores.json", {"images": kind, "scores": analysis["scores"]})
        where = f"on this site's {kind} images"
        write_scores(model.folder, [score_of(where, analysis["scores"], analysis)])
        page = _site_page(
            model, f"this site's {kind} images", split, analysis, settings.report_images
        )
    write_page(page, folder / "report.html")


def _checked(path: Path) -> Path:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is no name for a page. End --out with .html.")
    for file in (path, path.with_suffix(".json")):
        if os.path.lexists(file) and not is_report(file):
            raise InputError(f"{file} exists, and is not a report of ours. Give another --out.")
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
    settings = run.settings
    data = "the sites' own images" if settings.data == AT_SITES else Path(settings.data).name
    page = Page(f"{settings.method} on {data}", _summary(run))
    images, pictures = Section("Images"), pictures or settings.report_images
    images.note = "fedcausal report RUN --pictures adds some of the images."
    if not isinstance(run, FinishedRun):
        failure = read_failure(run.folder)
        page.facts = progress_facts(run, bool(failure))
        page.verdict = verdict_of_unfinished(bool(failure))
        page.warnings = list(filter(None, [failure, *warnings_of_faults(run.records)]))
        page.sections = [training_section(run), images]
        return page

    result, groups = run.result, findings.groups_of(run.analysis)
    page.warnings = result["warnings"]
    if is_multi_label(result) and "alone" not in result:
        page.facts = multi_label.facts_of(run, baseline)
        page.verdict = multi_label.verdict_of(run)
        scores = result["tests"], run.analysis["tests"], result["classes"], result["validation"]
        errors = multi_label.findings_section(*scores)
    else:
        page.facts = facts_of(run, baseline)
        page.verdict, errors = verdict_of(run), findings.errors_section(groups, result["classes"])
    if "alone" in result:
        images.note = "Each site's run lies in alone/, and fedcausal report gives it its own page."
    elif result["task"] != "single-label":
        images.note = _HEAT_MAPS if settings.has_cases else ""
    elif settings.sites or settings.data == AT_SITES or settings.is_private:
        images.note = (
            "No image leaves a site. "
            "A site can draw these for itself with: fedcausal report MODEL --images FOLDER"
        )
    elif settings.frozen and not may_load_encoder:
        images.note = "fedcausal report RUN adds the shortcut score, and --pictures some images."
    elif settings.frozen or pictures:
        try:
            check_code_of(settings, run.folder, trust_code)
            model = Model(run.folder, backbone=backbone, trust_code=trust_code)
            name, split = _simulated_images(run, model)
            if settings.frozen and name in groups:  # the run had only cached features
                groups[name]["shortcut"] = _analyse(model, split)["shortcut"]
            if pictures:
                images = _images_section(model, name, split)
        except UntrustedCodeError:
            raise
        except InputError as error:
            images.note = (
                f"The images or the encoder are not at hand. {without_example(str(error))}"
            )
    page.sections = [
        scores_section(run),
        training_section(run),
        errors,
        findings.causes_section(groups, run.analysis),
        images,
    ]
    return page


def _summary(run: StoredRun) -> str:
    settings, result = run.settings, run.result if isinstance(run, FinishedRun) else None
    parts = [
        counted(sum(site["role"] == "source" for site in run.sites.values()), "training site"),
        describe_backbone(settings.backbone, settings.trained_part),
        describe_kept(result) if result else None,
        f"seed {settings.seed}",
        "secure aggregation" if settings.secure_aggregation else None,
    ]
    summary = f"{', '.join(filter(None, parts))}."
    if result and result["decisions"]:
        summary += f" The plan's reasons: {' '.join(result['decisions'])}"
    return summary


def _site_page(
    model: Model, name: str, split: Split, analysis: dict[str, Any], pictures: bool
) -> Page:
    scores, unit, where = analysis["scores"], unit_of(model.task.name), f"On {name}"
    if model.task.is_multi_label:
        facts = multi_label.ranking_facts(scores, "here")
        errors = multi_label.findings_section({name: scores}, {name: analysis}, model.classes)
        sentences = multi_label.describe_findings(where, scores)
    else:
        metric = leading_metric([analysis["counts"]])
        label = f"{TITLES[metric]} here{', adapted' if analysis['adapted'] else ''}"
        score = with_interval(scores, metric, analysis["counts"])
        facts = [Fact(label, percent(score.value), describe_interval(score))]
        errors = findings.errors_section({name: analysis}, model.classes)
        sentences = describe_errors(where, analysis, model.classes, unit)
    sections = [errors, findings.causes_section({name: analysis}, {})]
    if pictures and model.task.name == "single-label":
        sections.append(_images_section(model, name, split))
    summary = f"{counted(len(split), unit)}."
    if not model.seen_folder:
        summary += " If the model trained on any of them, it scores too high."
    verdict = Verdict(list(sentences))
    return Page(f"The model on {name}", summary, facts, model.skipped, sections, verdict)


def _images_section(model: Model, name: str, split: Split) -> Section:
    return findings.images_section(
        make_pictures(model.network, model.views, split), name, model.classes
    )


def _simulated_images(run: FinishedRun, model: Model) -> tuple[str, Split]:
    """A name for the page, and some images of the weakest test or of the first source's validation.

    Raises `InputError` if they are no longer the images that the run used.
    """
    data, tests = open_data(run.settings), run.result["tests"]
    name = min(tests, key=lambda name: tests[name][run.metric], default="validation")
    site = name if name in data.targets else (data.targets or data.sources)[0]
    loaded = data.load(site, model.preprocessing)
    origin = load_origin(run.folder / "checkpoint")
    known = (origin.sites or {}).get(site)
    is_changed = known and known.fingerprint != fingerprint(loaded, str(origin.run_id).encode())
    if is_changed or name not in loaded.splits:
        raise InputError(f"The images of {site!r} have changed since the run.")
    split = loaded.splits[name].without_copies().relabel(loaded.classes, model.classes)
    split = subsample(split, MOST_EXAMINED)
    return (f"test {name}" if tests else f"validation at {site}"), split


def _labelled_images(folder: Path, model: Model) -> Split:
    """The labelled images that `evaluate` would score."""
    files = model.identify(model.list_labelled(folder)).to_score()
    if model.task.has_cases:  # each as the one vector that gives its answer
        vectors = model.examine_labelled(files).features[:, None]
        return Split(vectors, np.arange(len(files)), files.labels, units=files.units)
    decoded = decode_all(list(files.paths), model.preprocessing, folder.name, model.reader)
    return Split(decoded.store, np.arange(len(files)), files.labels, units=files.units)


def _analyse(model: Model, split: Split) -> dict[str, Any]:
    """Analyse `split` as a run analyses a test. Its metrics are under the key `scores`."""
    temperatures = np.array([1, model.calibration.temperature])
    examined = Examination(model.network, model.views, split, model.adapt)
    logs, labels = examined.log_probabilities, split.labels
    calibrated = model.calibration.soften(torch.from_numpy(logs))
    predicted = model.decision.labels(calibrated).numpy()
    sums = examined.prediction_sums(temperatures, predicted)
    sums |= examined.feature_sums(model.calibration)
    if split.is_multi_label:
        scored = calibrated.numpy(), labels, split.unit_numbers, model.classes
        scores = score_test(*scored, decided=predicted)
    else:
        scores = score(logs, labels, predicted) | effective_counts(labels, split.units)
    return summarise(sums) | {"scores": scores, "adapted": examined.adaptation > 0}
