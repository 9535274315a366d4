"""A site's labelled images: which may score or calibrate a model, and the model's outputs."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.events import Job, tell
from fedcausal_app.common.names import counted, name_key, set_flag
from fedcausal_app.common.windows import Window
from fedcausal_app.datasets.cache.images import check_readable, lost_class
from fedcausal_app.datasets.checks.classes import unknown_labels
from fedcausal_app.datasets.checks.seen import NEW, TRAINED, VALIDATED, how_cases_seen, how_seen
from fedcausal_app.datasets.groups import Groups, join_by_group, with_dicom_groups
from fedcausal_app.datasets.images.near_duplicates import THUMBNAIL, thumbnail_of
from fedcausal_app.datasets.images.picture import LOCALIZER
from fedcausal_app.datasets.images.reader import Reader, UnreadableImageError, hash_of_picture
from fedcausal_app.datasets.listing.partly_labelled import read_partly_labelled
from fedcausal_app.datasets.listing.python import export_dataset
from fedcausal_app.datasets.listing.user_data import read_user_data
from fedcausal_app.datasets.records import Collection, Record, number_labels, part_of
from fedcausal_app.datasets.types import Indices, Seen, has_label
from fedcausal_app.errors import DataError, InputError
from fedcausal_app.evaluation.metrics import LogProbabilities
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import with_absolute_paths
from fedcausal_app.stored.files import as_text, user_path

MOST_UNLABELLED = 1000  # more would take longer, and gain little


class AllTrainedError(InputError):
    """No image is left on which a model could be scored honestly."""


@dataclass(frozen=True)
class LabelledFiles:
    """The readable files of a folder or a label file, with a row for each."""

    paths: NDArray[np.object_]  # or cases
    labels: Indices
    units: Indices  # the images of a patient, and equal pictures, share a number
    seen: Indices  # how the model's run used each: `NEW`, `VALIDATED` or `TRAINED`
    has_groups: bool
    limits: list[Window]  # of the deep images, if the reader measures them
    skipped: dict[str, str]  # path: why
    left_out: int = 0  # since the run used them

    def __len__(self) -> int:
        return len(self.paths)

    def to_score(self) -> Self:
        """Those that the run never used, as in its own tests. At a source, those that validated."""
        how = self.seen.min()
        if how == TRAINED:
            raise AllTrainedError(
                f"The model trained on all {len(self):,} of these images, or on their copies or "
                "patients, so no score would be honest. Give other images."
            )
        kept = self._take(self.seen == how)
        if kept.left_out:
            tell("note", f"Left out {counted(kept.left_out, 'image')} that the model's run used.")
        if how == VALIDATED:
            tell("warning", "These are a source's validation images. Expect less at a new site.")
        return kept

    def to_calibrate(self, may_drop: bool) -> Self:
        """Those that did not train. Unless it `may_drop` them, labelled others are an error."""
        trained = self.paths[(self.seen == TRAINED) & has_label(self.labels)]
        if len(trained) and not may_drop:
            raise InputError(
                f"The model trained on {len(trained):,} of these {len(self):,} images, or on their "
                f"copies or patients, such as {trained[0]}. No promise would hold. Label other "
                f"images, or leave these out with {set_flag('duplicates', 'drop')}."
            )
        kept = self._take(self.seen != TRAINED)
        if kept.left_out:
            tell("note", f"Left out {counted(kept.left_out, 'image')} that the model trained on.")
        return kept

    def _take(self, rows: NDArray[np.bool_]) -> Self:
        columns = {name: getattr(self, name)[rows] for name in ("paths", "labels", "units", "seen")}
        return replace(self, **columns, left_out=int(np.sum(~rows)))


@dataclass(frozen=True)
class LabelledOutputs:
    """A model's outputs for labelled images, with a row for each."""

    log_probabilities: LogProbabilities
    features: NDArray[np.float32]
    labels: Indices
    units: Indices  # the images of a patient, and the copies of a picture, share a number
    has_groups: bool = False
    is_adapted: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_label(self) -> NDArray[np.bool_]:
        """Whether each image has one. Only `calibrate` takes those without."""
        return has_label(self.labels)

    def take(self, rows: Indices | NDArray[np.bool_]) -> Self:
        """Some of the images."""
        names = ("log_probabilities", "features", "labels", "units")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


def one_of_each(units: Indices, rng: np.random.Generator) -> Indices:
    """The position of one random image of each unit, in random order."""
    order = rng.permutation(len(units))
    return rng.permutation(order[np.unique(units[order], return_index=True)[1]])


def units_by_class(labels: Indices, units: Indices, classes: int) -> Indices:
    """How many patients or distinct images each class has."""
    return np.array([len(set(units[labels == number])) for number in range(classes)])


def list_labelled(data: Any, settings: Settings, classes: Sequence[str]) -> Collection:
    """List a `<class>/<image>` folder, a label file or a dataset, less its training part."""
    path, settings = _locate(data, settings, classes)
    return _checked(read_user_data(path, settings, has_domains=False), path, classes)


def list_partly_labelled(
    data: Any, settings: Settings, classes: Sequence[str], expects_labels: bool
) -> Collection:
    """`list_labelled`, and a sample of the images without a label."""
    path, settings = _locate(data, settings, classes)
    try:
        found = read_partly_labelled(path, settings, classes, expects_labels)
        listed = _checked(found, path, classes)
    except DataError as error:
        hint = " If the images have no labels, give --shares." if expects_labels else ""
        raise InputError(f"{error}{hint}") from None
    unlabelled = [record for record in listed.records if not record.label]
    sample = random.Random(0).sample(unlabelled, min(len(unlabelled), MOST_UNLABELLED))
    listed.records = [record for record in listed.records if record.label] + sample
    return listed


def _locate(data: Any, settings: Settings, classes: Sequence[str]) -> tuple[Path, Settings]:
    path = user_path(data) if isinstance(data, str | os.PathLike) else export_dataset(data)
    if not path.exists():
        raise InputError(f"There is no folder or file {path}. Check the path.")
    escaped = {as_text(name): name for name in classes if as_text(name) != name}  # as we write CSV
    given: dict[str, Any] = {"data": str(path), "labels": escaped | settings.labels}
    given |= {"classes": tuple(classes)} if settings.is_multi_label else {}  # others are left out
    return path, with_absolute_paths(settings.model_copy(update=given))


def _checked(listed: Collection, path: Path, classes: Sequence[str]) -> Collection:
    labels = filter(None, (name for record in listed.records for name in record.classes))
    if fault := unknown_labels(str(path), labels, classes):
        raise fault
    others = [record for record in listed.records if part_of(record.part) != "train"]
    if 0 < (training := len(listed.records) - len(others)) < len(listed.records):
        listed.notes.append(f"Left out the training split, of {counted(training, 'image')}.")
        listed.records = others
    _tell_all(listed.notes, listed.warnings)
    return listed


def _tell_all(notes: list[str], warnings: list[str]) -> None:
    for kind, texts in (("note", notes), ("warning", warnings)):
        for text in texts:
            tell(kind, text)


def identify(
    listed: Collection,
    settings: Settings,
    classes: Sequence[str],
    reader: Reader,
    seen: Sequence[Seen],
) -> LabelledFiles:
    """Read each file, to know its patient and whether the model's run has `seen` it."""
    records: list[Record] = []
    limits: list[Window] = []
    ids, pictures, skipped = [], [], dict(listed.skipped)
    looks, job = np.zeros(len(listed.records), THUMBNAIL), Job("Reading", len(listed.records))
    for record in listed.records:
        job.advance(1)
        try:
            picture = reader.load(record.image)
        except UnreadableImageError as error:
            if error.reason != LOCALIZER:
                skipped[str(record.image)] = error.reason
            continue
        image = reader.render(picture, None)[0]
        if seen and not settings.has_cases:
            looks[len(records)] = thumbnail_of(image)
        records.append(record)
        ids.append(picture.ids)
        pictures.append(hash_of_picture(picture, image))
        limits += filter(None, [reader.limits(picture)])
    _check_readable(listed.records, records, skipped, settings)

    labels = number_labels(records, classes, settings.is_multi_label)
    if settings.has_groups:
        records, notes, warnings = with_dicom_groups(records, ids)
        _tell_all(notes, warnings)
    groups = list(map(Groups(records, settings).key, records))
    hashes = np.array(pictures, "S32")
    units = join_by_group(np.unique(hashes, return_inverse=True)[1], groups)
    paths, how = np.array([record.image for record in records], object), np.full(len(units), NEW)
    if seen and settings.has_cases:
        how = how_cases_seen(seen, paths.tolist(), units)
    elif seen:
        how = how_seen(seen, hashes, looks[: len(records)], units)
    return LabelledFiles(paths, labels, units, how, any(groups), limits, skipped)


def _check_readable(
    listed: list[Record], readable: list[Record], skipped: dict[str, str], settings: Settings
) -> None:
    check_readable("the given images", len(readable), skipped, settings)
    known = {"", *(name_key(record.label) for record in readable)}
    if lost := next((r for r in listed if name_key(r.label) not in known and not r.findings), None):
        reason = skipped.get(str(lost.image), LOCALIZER)
        raise lost_class("this site", lost.label, f"{lost.image} ({reason})")
    warn_of_skipped(skipped)


def warn_of_skipped(skipped: dict[str, str]) -> None:
    """Tell the user of unreadable files, if there are any."""
    if skipped:
        files = counted(len(skipped), "unreadable file")
        tell("warning", f"Skipped {files}, such as {min(skipped)}.")
