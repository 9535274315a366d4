"""A site's labelled images, as a model sees them."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.datasets.own_data import read_own
from fedcausal_app.datasets.python import export_dataset
from fedcausal_app.datasets.types import Indices
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.metrics import LogProbabilities
from fedcausal_app.events import tell
from fedcausal_app.names import name_key
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import with_absolute_paths
from fedcausal_app.storage import user_path
from fedcausal_app.windows import Scale


@dataclass(frozen=True)
class LabelledFiles:
    """The files whose class a model knows."""

    path: Path
    labels: dict[Path, int]
    groups: dict[Path, str]
    skipped: dict[str, str]  # path: why
    unknown_classes: list[str]


@dataclass(frozen=True)
class Labelled:
    """A model's outputs for labelled images, with a row for each."""

    log_probabilities: LogProbabilities
    features: NDArray[np.float32]
    labels: Indices
    units: Indices  # the images of a patient, and the copies of a picture, share a number
    has_groups: bool = False
    scale: Scale | None = None  # on which its deep images were read
    skipped: dict[str, str] = field(default_factory=dict)
    unknown_classes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Indices | NDArray[np.bool_]) -> Self:
        """Some of the images."""
        names = ("log_probabilities", "features", "labels", "units")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


def list_labelled(data: Any, settings: Settings, classes: Sequence[str]) -> LabelledFiles:
    """List a `<class>/<image>` folder, a label file or a dataset."""
    path = user_path(data) if isinstance(data, str | os.PathLike) else export_dataset(data)
    if not path.exists():
        raise InputError(f"There is no folder or file {path}. Check the path.")
    settings = with_absolute_paths(settings.model_copy(update={"data": str(path)}))
    found = read_own(path, settings, has_domains=False)
    number = {name_key(name): index for index, name in enumerate(classes)}
    known = {cast(Path, r.image): r for r in found.records if name_key(r.label) in number}
    if not known:
        raise nothing_to_score(path, classes)
    for kind, texts in (("note", found.notes), ("warning", found.warnings)):
        for text in texts:
            tell(kind, text)
    parts = Counter(record.part for record in found.records if record.part)
    if len(parts) > 1:
        each = ", ".join(f"{count:,} {name!r}" for name, count in parts.most_common(5))
        tell("warning", f"All splits count alike ({each}). Leave out any that trained the model.")
    return LabelledFiles(
        path,
        {file: number[name_key(record.label)] for file, record in known.items()},
        {file: name_key(record.group) for file, record in known.items()},
        dict(found.skipped),
        sorted({r.label for r in found.records if name_key(r.label) not in number}),
    )


def nothing_to_score(path: Path, classes: Sequence[str]) -> InputError:
    """The error for images of which none can be compared with its label."""
    return InputError(
        f"{path} has no readable image of a class that the model knows. Give a folder with one "
        f"folder for each class: {', '.join(classes[:10])}."
    )


def one_of_each(units: Indices, rng: np.random.Generator) -> Indices:
    """The position of one random image of each unit, in random order."""
    order = rng.permutation(len(units))
    return rng.permutation(order[np.unique(units[order], return_index=True)[1]])
