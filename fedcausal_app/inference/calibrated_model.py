"""Write a copy of a model that is calibrated to one site."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedcausal_app.common.arrays import Arrays, sha256
from fedcausal_app.common.names import set_flag
from fedcausal_app.common.windows import Scale, choose_scale, measure_scale
from fedcausal_app.datasets.checks.seen import remember_seen
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.tables import as_markdown
from fedcausal_app.inference import model_files
from fedcausal_app.inference.finding_fit import fit_findings, promised_findings, shares_by_finding
from fedcausal_app.inference.goals import Goals
from fedcausal_app.inference.labelled_images import list_partly_labelled
from fedcausal_app.inference.model import Model
from fedcausal_app.inference.model_spec import ReaderSpec
from fedcausal_app.inference.recalibration import (
    assign_roles,
    check_count,
    familiar_at_site,
    fit_site,
)
from fedcausal_app.inference.site_fit import SiteFit
from fedcausal_app.inference.track_record import read_scores, write_scores
from fedcausal_app.models.calibration import NO_UNFAMILIAR_FLAG, NOT_CALIBRATED
from fedcausal_app.stored.arrays import write_arrays
from fedcausal_app.stored.files import atomic, new_folder

_HEADING = "\n## At one site\n"


def check_out(out: Path, model: Path) -> None:
    """Raise `InputError` unless `out` is free, and outside the old model's folder."""
    is_empty = out.is_dir() and not any(out.iterdir()) and out.resolve() != Path.cwd()
    if os.path.lexists(out) and not is_empty:
        raise InputError(f"{out} exists. Give another --out.")
    around = next(parent for parent in out.resolve().parents if parent.exists())
    if not (around.is_dir() and os.access(around, os.W_OK)):
        raise InputError(f"Cannot make a folder in {around}. Give another --out.")
    if out.resolve().is_relative_to(folder := model_files.find_description(model).parent.resolve()):
        raise InputError(f"The old model stays as it is. Give an --out outside {folder}.")


def write_calibrated(model: Model, data: Any, out: Path, goals: Goals) -> None:
    """Fit the model to a site's images, and write the result as a new model."""
    classes, is_multi_label, positive = model.classes, model.task.is_multi_label, None
    if is_multi_label:  # bad goals are refused before any image is read
        shares_by_finding(goals, classes)
    else:
        positive, _ = goals.positive_among(classes), goals.shares_of(classes)
    listed = list_partly_labelled(data, model.settings, classes, goals.shares is None)
    labelled = sum(bool(record.label) for record in listed.records)
    check_count(labelled, len(listed.records) - labelled)
    if model.site and model.site.summary.is_calibrated and not labelled and goals.shares is None:
        raise InputError(
            "This would replace the model's calibration with none. Give --shares or labels too."
        )
    # This calibration replaces an earlier one, and so does the site's scale of deep images.
    model.network.refit, model.reader = None, replace(model.reader, pinned=None, measures=True)
    files = model.identify(listed).to_calibrate(may_drop=model.settings.duplicates == "drop")
    if is_multi_label:  # and too few labels before any is encoded
        promised_findings(goals, classes, files.labels, files.units)
    else:
        assign_roles(files.labels, files.units, goals, positive)
    if len(set(files.units)) == 1:
        raise InputError(
            "These images are all of one patient, or copies of one picture. If anonymising gave "
            f"all patients one id, add {set_flag('group-pattern', 'none')}."
        )
    scale = choose_scale(measure_scale(files.limits), model.reader.known) if files.limits else None
    model.reader = replace(model.reader, pinned=scale)

    images = model.examine_labelled(files)
    if is_multi_label:
        site = fit_findings(images, model.spec, goals)
    else:
        site = fit_site(images, classes, model.spec.temperature, goals)
    familiar = familiar_at_site(site) or ({} if model.site else model.calibration.familiar)

    with new_folder(out) as folder:
        _copy_weights_and_code(model.folder, folder)
        write_scores(folder, read_scores(model.folder))
        if familiar:
            write_arrays(folder / "familiar.safetensors", familiar)
        changes = _as_it_read(model, site, scale, familiar) | model_files.write_site_fit(
            folder, site
        )
        model_files.write_description(folder, model.spec.model_copy(update=changes))
        with atomic(folder / "README.md") as card:
            card.write_text(_card(model.folder / "README.md", site), encoding="utf-8")
    if model.seen_folder:
        remember_seen(model.seen_folder, model.spec.weights_sha256)


def _copy_weights_and_code(old: Path, new: Path) -> None:
    for file in (old / "model.safetensors", *old.rglob("*.py")):
        with atomic(new / file.relative_to(old)) as scratch:
            shutil.copyfile(file, scratch)


def _as_it_read(
    model: Model, site: SiteFit, scale: Scale | None, familiar: Arrays
) -> dict[str, Any]:
    """The promises hold only for images that are read and encoded as these were."""
    mended = (NO_UNFAMILIAR_FLAG, NOT_CALIBRATED) if site.summary.images else NO_UNFAMILIAR_FLAG
    skipped = [text for text in model.skipped if not text.startswith(mended)]
    if not familiar:
        skipped.append(f"{NO_UNFAMILIAR_FLAG}: it was calibrated on too few.")
    return {
        "adapt": False,
        "backbone": model.backbone_name,
        "preprocessing": model.preprocessing,
        "reader": ReaderSpec.of(replace(model.reader, pinned=scale)),
        "precision": model.network.precision,
        "familiar_sha256": sha256(familiar) if familiar else None,
        "skipped": skipped,
    }


def _card(old: Path, site: SiteFit) -> str:
    card = old.read_text(encoding="utf-8") if old.exists() else "# Image classifier\n"
    sentences = [
        *map(as_markdown, site.summary.sentences()),
        "Whatever stands above is of the model before this calibration.",
        "`site.safetensors` holds features of the site's images, for `fedcausal monitor`. They can "
        "reveal something of those images, so keep this model at the site.",
    ]
    lines = "".join(f"- {text}\n" for text in sentences)
    return f"{card.partition(_HEADING)[0]}{_HEADING}\n{lines}"
