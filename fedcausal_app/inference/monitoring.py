"""Whether unlabelled images have drifted from those that a model was trained or calibrated on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.stats import binom

from fedcausal_app.common.events import Job, tell
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.display import html_sentences, html_table
from fedcausal_app.inference.model import Model
from fedcausal_app.inference.reading import ONE_PATIENT_ID, Read, each_image, read_each
from fedcausal_app.models.calibration import IMAGES_FOR_AN_AXIS, Calibration, sketch

Features = NDArray[np.float32]

LEAST_IMAGES = 10
_MOST_TESTED = 1000
_LEVEL = 0.01
_PERMUTATIONS = 999
# One source's images can be further out than those of all sources together.
_USUAL_UNFAMILIAR_SHARE = _USUAL_COMMON_SHARE = 0.1
_MOST_LISTED = 10
_FROZEN = 5  # equal pictures. Fewer are more likely files that were copied
STUCK_SHARE = 0.1  # from which blank and frozen frames are drift


class Drift(dict[str, Any]):
    """What `fedcausal monitor --json` prints. A notebook shows it as a table."""

    def sentences(self) -> list[str]:
        """The finding, in words."""
        verb = "have drifted" if self["drift"] else "show no drift"
        own = "was calibrated" if self["reference"] == "calibration" else "was trained"
        found = [
            f"The {self['images']:,} images {verb} from those on which the model {own}: "
            f"distance {self['distance']:.2f}, where 0 is none and 1 the most."
        ]
        if self["unfamiliar"] is not None:
            found.append(f"{self['unfamiliar']:.0%} of them are unfamiliar.")
        if self["stuck"] >= STUCK_SHARE:
            found.append(f"{self['stuck']:.0%} are blank or frozen frames. Check the camera.")
        elif self["drift"]:
            found.append("Check the model on some labelled ones, and calibrate it to them.")
        return found

    def grid(self) -> list[list[str]]:
        """The images that lie furthest out."""
        rows = [[one["path"], f"{one['distance']:.2f}"] for one in self["most_drifted"]]
        return [["Furthest out", "Distance (unfamiliar above 1)"], *rows]

    def _repr_html_(self) -> str:
        return html_sentences(self.sentences()) + html_table(self.grid())


def can_monitor(model: Model) -> bool:
    """Whether the model holds something to compare images with."""
    return bool(model.site or model.calibration.familiar)


def stuck_share(images: Sequence[Read]) -> float:
    """The share of the images that are blank, or one picture again and again.

    The test of features counts equal pictures once, and so cannot see a camera that has stopped.
    """
    counts = Counter(image.digest for image in images)
    return float(np.mean([one.is_blank or counts[one.digest] >= _FROZEN for one in images]))


class Seen(NamedTuple):
    """What the test for drift needs of an image."""

    patient: str
    features: Features


def one_for_each_patient(images: Mapping[str, Seen]) -> Features:
    """Of images by their digest, the features of independent ones.

    The digest picks a patient's image as if at random. The first might always be one kind of view.
    """
    chosen = {images[digest].patient or digest: images[digest] for digest in sorted(images)}
    return np.array([one.features for one in chosen.values()])


def find_drift(model: Model, images: Any) -> Drift:
    """Test images for drift, and name those that lie furthest out."""
    if not can_monitor(model):
        raise InputError(
            "This model holds nothing of its sources to compare images with. "
            "Run `fedcausal calibrate` on it, and monitor the result."
        )
    sources = list(each_image(images, model.files_in))
    sample: dict[str, Seen] = {}
    read, distances, skipped, job = [], [], {}, Job("Monitoring", len(sources))
    reader = replace(model.reader, refuses_other_scales=False)  # another scale is drift
    for number, (image, found) in enumerate(
        model.examine(read_each(iter(sources), reader, model.preprocessing))
    ):
        job.advance(1)
        name = str(image.path or f"image {number}")
        if found.features is None:
            skipped[name] = str(found.error)
            continue
        read.append(image)
        distances.append((_how_far(model, found.features), name))
        sample[image.digest + image.patient] = Seen(image.patient, found.features.copy())
        if len(sample) > _MOST_TESTED:
            del sample[max(sample)]  # the keys are hashes, so the least are a random sample
    if skipped:
        tell("warning", f"Skipped {len(skipped)} unreadable file(s), such as {min(skipped)}.")
    features = one_for_each_patient(sample)
    if len(features) == 1 < len(sample):
        tell("warning", ONE_PATIENT_ID)
        features = np.array([one.features for one in sample.values()])
    stuck = stuck_share(read) if len(read) >= LEAST_IMAGES else 0.0
    if len(features) < LEAST_IMAGES and stuck < STUCK_SHARE:
        raise InputError(
            f"Monitoring needs {LEAST_IMAGES} different images or patients, and there are "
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


def measure_drift(model: Model, features: Features, stuck: float = 0) -> dict[str, Any]:
    """Test the features of independent images. `distance` is 0 for no drift, and at most 1.

    `stuck` is what `stuck_share` gives for all images.
    """
    rows, reference = torch.from_numpy(features), "calibration" if model.site else "training"
    drift, distance, p_value = False, 0.0, None
    if len(rows) >= LEAST_IMAGES and model.site:
        distance, p_value = energy_test(model.site.references, sketch(rows).numpy())
        drift = p_value <= _LEVEL
    elif len(rows) >= LEAST_IMAGES:
        drift, distance = _differ_from_sources(model.calibration, rows)
    if stuck >= STUCK_SHARE:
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


def energy_test(references: Features, new: Features) -> tuple[float, float]:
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


def _how_far(model: Model, features: Features) -> float:
    """An image's distance, in units of the flag's limit or else of the references' own spread."""
    row, calibration = torch.from_numpy(features)[None], model.calibration
    if calibration.familiar:
        return float(calibration.distance(row)) / float(calibration.familiar["limit"])
    assert model.site
    references = model.site.references
    spread = cdist(references, references).max()
    return float(cdist(sketch(row).numpy(), references).mean() / max(spread, 1e-12))
