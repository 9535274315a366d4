"""Whether unlabelled images have drifted from those that a model was trained or calibrated on."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.stats import binom

from fedcausal_app.common.events import Job, tell
from fedcausal_app.datasets.groups import FOUND, with_dicom_groups
from fedcausal_app.datasets.listing.user_data import groups_of_files
from fedcausal_app.datasets.records import Record
from fedcausal_app.diagnostics.sums import Floats
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.tables import html_sentences, html_table
from fedcausal_app.inference.inputs import ImageSource, Read, read_each
from fedcausal_app.inference.labelled_images import warn_of_skipped
from fedcausal_app.inference.model import Model
from fedcausal_app.models.calibration import IMAGES_FOR_AN_AXIS, Calibration, sketch

_LEAST_IMAGES = 10
_MOST_TESTED = 1000
_LEVEL = 0.01
_PERMUTATIONS = 999
# One source's images can be further out than those of all sources together.
_USUAL_UNFAMILIAR_SHARE = _USUAL_COMMON_SHARE = 0.1
_MOST_LISTED = 10
_FROZEN = 5  # equal pictures. Fewer are more likely files that were copied
_STUCK_SHARE = 0.1  # from which blank and frozen frames are drift


class Drift(dict[str, Any]):
    """What `fedcausal monitor --json` prints. A notebook shows it as a table."""

    def sentences(self) -> list[str]:
        """The finding, in words."""
        verb = "have drifted" if self["drift"] else "show no drift"
        made = "was calibrated" if self["reference"] == "calibration" else "was trained"
        sentences = [
            f"The {self['images']:,} images {verb} from those on which the model {made}: "
            f"distance {self['distance']:.2f}, where 0 is none and 1 the most."
        ]
        if self["unfamiliar"] is not None:
            sentences.append(f"{self['unfamiliar']:.0%} of them are unfamiliar.")
        if self["stuck"] >= _STUCK_SHARE:
            sentences.append(f"{self['stuck']:.0%} are blank or frozen frames. Check the camera.")
        elif self["drift"]:
            sentences.append("Check the model on some labelled ones, and calibrate it to them.")
        return sentences

    def grid(self) -> list[list[str]]:
        """The images that lie furthest out."""
        rows = [[image["path"], f"{image['distance']:.2f}"] for image in self["most_drifted"]]
        return [["Furthest out", "Distance (unfamiliar above 1)"], *rows]

    def _repr_html_(self) -> str:
        return html_sentences(self.sentences()) + html_table(self.grid())


def can_monitor(model: Model) -> bool:
    """Whether the model holds something to compare images with."""
    return bool(model.site or model.calibration.familiar)


def stuck_share(images: Sequence[Read]) -> float:
    """The share of the images that are blank, or one picture again and again. 0 for too few.

    The test of features counts equal pictures once, and so cannot see a camera that has stopped.
    """
    counts = Counter(image.digest for image in images)
    is_stuck = [image.is_blank or counts[image.digest] >= _FROZEN for image in images]
    return float(np.mean(is_stuck)) if len(images) >= _LEAST_IMAGES else 0.0


def one_for_each_patient(
    images: Iterable[tuple[Read, Floats]], groups: Mapping[Path, str] | None = None
) -> Floats:
    """Of images with their features, the features of independent ones.

    Args:
        images: The digest picks a patient's image as if at random. The first might always be one
            kind of view.
        groups: Those of the files. DICOM's ids are added to them.
    """
    ordered = sorted(images, key=lambda pair: (pair[0].digest, pair[0].ids))
    named = [groups.get(image.path, "") if groups and image.path else "" for image, _ in ordered]
    records = [Record(Path(), "", "", group=group and FOUND + group) for group in named]
    records = with_dicom_groups(records, [image.ids for image, _ in ordered])[0]
    chosen = {
        record.group or image.digest: features
        for record, (image, features) in zip(records, ordered, strict=True)
    }
    return np.array(list(chosen.values()))


def is_testable(features: Floats, stuck: float) -> bool:
    """Whether `measure_drift` can say anything about them."""
    return len(features) >= _LEAST_IMAGES or stuck >= _STUCK_SHARE


def find_drift(model: Model, images: Any) -> Drift:
    """Test images for drift, and name those that lie furthest out."""
    if not can_monitor(model):
        raise InputError(
            "This model holds nothing of its sources to compare images with. "
            "Run `fedcausal calibrate` on it, and monitor the result."
        )
    with model.sources_of(images) as sources:
        return _drift_of(model, list(sources), images)


def _drift_of(model: Model, sources: list[ImageSource], images: Any) -> Drift:
    sample: dict[str, tuple[Read, Floats]] = {}
    read, distances, skipped, job = [], [], {}, Job("Monitoring", len(sources))
    reader = replace(model.reader, refuses_other_scales=False)  # another scale is drift
    examined = model.examine(read_each(iter(sources), reader, model.preprocessing))
    for number, (image, prediction) in enumerate(examined):
        job.advance(1)
        name = str(image.path or f"image {number}")
        if prediction.features is None:
            skipped[name] = str(prediction.error)
            continue
        read.append(image)
        distances.append((_relative_distance(model, prediction.features), name))
        sample[image.digest + "".join(image.ids)] = image, prediction.features.copy()
        if len(sample) > _MOST_TESTED:
            del sample[max(sample)]  # the keys are hashes, so the least are a random sample
    warn_of_skipped(skipped)
    files = [image.path for image in read if image.path]
    groups = groups_of_files(files, images, model.settings)
    features = one_for_each_patient(sample.values(), groups)
    if is_one := len(features) == 1 < len(sample):
        tell("warning", "All images have one patient id, as after anonymising, so it is ignored.")
    if is_one or not model.settings.has_groups:
        nameless = ((image._replace(ids=()), row) for image, row in sample.values())
        features = one_for_each_patient(nameless, groups)
    if not is_testable(features, stuck := stuck_share(read)):
        raise InputError(
            f"Monitoring needs {_LEAST_IMAGES} different images or patients, and there are "
            f"{len(features)}. Give more: 50 are a good start."
        )
    furthest = sorted(distances, reverse=True)[:_MOST_LISTED]
    unfamiliar = float(np.mean([distance > 1 for distance, _ in distances]))
    return Drift(
        measure_drift(model, features, stuck),
        stuck=stuck,
        images=len(distances),
        tested=len(features),
        unfamiliar=unfamiliar if model.calibration.familiar else None,
        most_drifted=[{"path": name, "distance": distance} for distance, name in furthest],
        skipped=skipped,
    )


def measure_drift(model: Model, features: Floats, stuck: float = 0) -> dict[str, Any]:
    """Test the features of independent images. `distance` is 0 for no drift, and at most 1.

    `stuck` is what `stuck_share` gives for all images.
    """
    rows, reference = torch.from_numpy(features), "calibration" if model.site else "training"
    drift, distance, p_value = False, 0.0, None
    if len(rows) >= _LEAST_IMAGES and model.site:
        distance, p_value = energy_test(model.site.references, sketch(rows).numpy())
        drift = p_value <= _LEVEL
    elif len(rows) >= _LEAST_IMAGES:
        drift, distance = _differ_from_sources(model.calibration, rows)
    if stuck >= _STUCK_SHARE:
        drift, distance = True, max(distance, stuck)
    return {"drift": drift, "distance": distance, "p_value": p_value, "reference": reference}


def _differ_from_sources(calibration: Calibration, features: torch.Tensor) -> tuple[bool, float]:
    """A rule of thumb, since the sources send no single image's features to test against.

    What their axes do not explain points every way at a source, and one way at another site.
    """
    rest, count = calibration.unexplained(features).double().numpy(), len(features)
    squares = max(np.square(rest).sum(), 1e-12)
    common = float(max(np.square(rest.sum(axis=0)).sum() / squares - 1, 0) / (count - 1))
    fitted_on = IMAGES_FOR_AN_AXIS * len(calibration.familiar["axes"])
    by_chance = 2 / fitted_on + 0.5 / count
    flagged = int(calibration.is_unfamiliar(features).sum())
    are_many = binom.sf(flagged - 1, count, _USUAL_UNFAMILIAR_SHARE) <= _LEVEL
    return bool(are_many or common > _USUAL_COMMON_SHARE + by_chance), common


def energy_test(references: Floats, new: Floats) -> tuple[float, float]:
    """Székely and Rizzo's energy coefficient of two samples, and its p-value by permutation."""
    both, count = np.r_[references, new], len(references)
    distances = cdist(both, both)
    # The first row is the true split. The others are random.
    is_new = np.tile(np.arange(len(both)) >= count, (_PERMUTATIONS + 1, 1))
    is_new[1:] = np.random.default_rng(0).permuted(is_new[1:], axis=1)
    to_new = is_new @ distances
    between, within_new = (to_new * ~is_new).sum(axis=1), (to_new * is_new).sum(axis=1)
    within_references = distances.sum() - 2 * between - within_new
    apart = 2 * between / (count * len(new))
    energy = apart - within_references / (count * (count - 1))
    energy -= within_new / (len(new) * (len(new) - 1))
    p_value = np.mean(energy >= energy[0] - 1e-12)
    return float(max(energy[0], 0) / max(apart[0], 1e-12)), float(p_value)


def _relative_distance(model: Model, features: Floats) -> float:
    """An image's distance, in units of the flag's limit or else of the references' own spread."""
    row, calibration = torch.from_numpy(features)[None], model.calibration
    if calibration.familiar:
        return float(calibration.distance(row)) / float(calibration.familiar["limit"])
    assert model.site
    references = model.site.references
    spread = cdist(references, references).max()
    return float(cdist(sketch(row).numpy(), references).mean() / max(spread, 1e-12))
