"""A random sample of a folder's images that a person labels, and the file of their answers."""

import csv
import io
import os
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from fedcausal_app.datasets.checks.seen import TRAINED
from fedcausal_app.datasets.listing.partly_labelled import PICKED_FROM
from fedcausal_app.datasets.listing.tables import is_blank, read_table
from fedcausal_app.datasets.records import Collection, Record
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.inference.inputs import Read
from fedcausal_app.inference.model import Model
from fedcausal_app.stored.files import as_path_text, as_text, writing

_COLUMNS = ["path", "label", PICKED_FROM]
_MOST_SPARE = 300  # images, in place of those that are skipped or cannot be used


class Labelling:
    """Asks for one image after another until `count` have a label. The model never predicts.

    It goes on from the answers that are in `out` already.
    """

    def __init__(self, model: Model, folder: Path, out: Path, count: int) -> None:
        if model.task.name != "single-label":
            raise InputError(
                f"The page gives one class to one image, and this model is for "
                f"task={model.task.name}. Write a label file for `calibrate`."
            )
        if blank := next(filter(is_blank, model.classes), None):
            raise InputError(
                f"In a label file, the class {blank!r} would count as no label. Sort some images "
                "into folders with the classes' names instead."
            )
        self.classes, self.count = model.classes, count
        self._folder, self._out = folder.resolve(), out.resolve()
        self._saved = out.read_bytes() if out.exists() else None
        self.answers = self._read_answers()  # each image's label in order. A skipped one's is ""
        others = [
            path
            for path in cast(list[Path], model.files_in([self._folder]))
            if path not in self.answers
        ]
        order = random.Random(0).sample(others, min(len(others), count + _MOST_SPARE))
        # As `calibrate` reads them: deep images on the site's own scale.
        model.reader = replace(model.reader, pinned=None, measures=True)
        self._ahead = self._usable(model.read([*self.answers, *_without_trained(model, order)]))
        self._pictures: dict[Path, Pixels] = {}
        if not (self.answers or self.current()):
            raise InputError(
                f"{folder} has no readable image that the model did not train on. Give another."
            )
        self._save(self.answers)  # so that a file that cannot be written shows now

    @property
    def labelled(self) -> int:
        """How many images have a label."""
        return sum(map(bool, self.answers.values()))

    def current(self) -> tuple[Path, Pixels] | None:
        """The image to ask for, unless there are enough labels or no more images."""
        while self.labelled < self.count:
            for path, pixels in self._pictures.items():
                if path not in self.answers:
                    return path, pixels
            if not (following := next(self._ahead, None)):
                break
            self._pictures[following[0]] = following[1]
        return None

    def answer(self, label: str) -> None:
        """Store the current image's label, or with "" that it was skipped."""
        if label and label not in self.classes:
            raise unknown("class", label, self.classes)
        if current := self.current():
            self._save(self.answers | {current[0]: label})

    def undo(self) -> None:
        """Take back the latest answer, so that its image is asked for again."""
        self._save(dict(list(self.answers.items())[:-1]))

    @staticmethod
    def _usable(images: Iterator[Read]) -> Iterator[tuple[Path, Pixels]]:
        """The readable ones, and of equal pictures the first."""
        digests = set()
        for image in images:
            if image.path and image.pixels is not None and image.digest not in digests:
                digests.add(image.digest)
                yield image.path, image.pixels

    def _read_answers(self) -> dict[Path, str]:
        if self._saved is None:
            return {}
        names = {as_text(name): name for name in ["", *self.classes]}
        with suppress(InputError, KeyError):
            table = read_table(self._out, lambda header: PICKED_FROM in header)
            if list(table.names) == _COLUMNS:
                paths, labels, folders = map(table.column, _COLUMNS)
                if set(map(self._absolute, folders)) <= {self._folder}:
                    pairs = zip(paths, labels, strict=True)
                    return {self._absolute(path): names[label] for path, label in pairs}
        raise InputError(
            f"{self._out} exists, and holds no labels of these images and classes. "
            "Give another --out."
        )

    def _save(self, answers: dict[Path, str]) -> None:
        if (self._out.read_bytes() if self._out.exists() else None) != self._saved:
            raise InputError(f"Another program has changed {self._out}. Start this one again.")
        text, folder = io.StringIO(), self._relative(self._folder)
        rows = ([self._relative(path), as_text(label), folder] for path, label in answers.items())
        csv.writer(text, lineterminator="\n").writerows([_COLUMNS, *rows])
        content = text.getvalue().encode(errors="backslashreplace")
        with writing(self._out) as scratch:
            scratch.write_bytes(content)
        self.answers, self._saved = answers, content

    def _relative(self, path: Path) -> str:
        """From the file's folder, so that both can move together."""
        return as_path_text(os.path.relpath(path, self._out.parent))

    def _absolute(self, text: str) -> Path:
        return Path(os.path.normpath(self._out.parent / text))


def _without_trained(model: Model, paths: list[Path]) -> list[Path]:
    """`calibrate` would refuse the labels of images that the model trained on."""
    if not (model.seen_folder and paths):
        return paths
    files = model.identify(Collection([Record(path, "", "images") for path in paths]))
    return list(files.paths[files.seen != TRAINED])
