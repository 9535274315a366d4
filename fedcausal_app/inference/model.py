"""A trained model, and predictions from it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.compatibility import FIRST
from fedcausal_app.datasets.images import Reader
from fedcausal_app.datasets.own_data import list_images, read_own
from fedcausal_app.datasets.python import export_dataset
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.evaluation.metrics import Metrics, auc, score
from fedcausal_app.events import tell
from fedcausal_app.hardware import choose_device
from fedcausal_app.inference import model_files
from fedcausal_app.inference.reading import each_image, read_each
from fedcausal_app.models import is_published
from fedcausal_app.models.classifier import Classifier, Inference, inference_batch
from fedcausal_app.models.seeding import seeded
from fedcausal_app.names import name_key
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.settings.layers import absolute_backbone, reading_settings, with_absolute_paths
from fedcausal_app.storage import damaged, user_path
from fedcausal_app.trust import import_stored

PathLike = str | os.PathLike[str]
ImageLike = PathLike | Image.Image | NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Prediction:
    """One image's result. For a file that cannot be read, only `path` and `error` are set."""

    path: Path | None
    label: str | None = None
    confidence: float | None = None
    log_probabilities: NDArray[np.float32] | None = None  # raw, in the order of `Model.classes`
    error: str | None = None
    outlier_score: float | None = None  # FOOGD's: larger for images less like the sources'
    unfamiliar: bool | None = None  # unlike any source's images; None if the model cannot tell
    probabilities: NDArray[np.float32] | None = None  # calibrated; `confidence` is the highest


class Model:
    """A trained classifier, loaded from a run's folder or from its `model/`.

    It needs no training data. If its encoder is frozen it needs that encoder's files, and
    `backbone` can say where they are on this machine. `adapt` overrides the run's setting.
    `trust_code` lets it import a method from the model's own folder. Other keywords say how images
    are found and read: `columns`, `images`, `layout`, `finding`, `uncertain`, `fit` and `window`.
    """

    def __init__(
        self,
        path: PathLike,
        device: str = "auto",
        adapt: bool | None = None,
        backbone: str | None = None,
        trust_code: bool = False,
        **settings: Any,
    ) -> None:
        self._settings = reading_settings(settings)
        description_path = model_files.find_description(user_path(path))
        description = model_files.read_description(description_path)
        folder = description_path.parent
        import_stored("method", description["method"], folder, trust_code)
        try:
            weights = model_files.read_pinned(
                folder / "model.safetensors", description["weights_sha256"]
            )
            self.classes: list[str] = list(description["classes"])
            self.preprocessing = Preprocessing(**description["preprocessing"])
            self.reader = model_files.reader_of(description)
            self.adapt = bool(description["adapt"] if adapt is None else adapt)
            if backbone and not (description["encoder"] or is_published(description["backbone"])):
                raise InputError("This model holds its own backbone. Leave out --backbone.")
            name = absolute_backbone(backbone) if backbone else description["backbone"]
            with seeded(0):  # building draws random weights; keep the caller's random state
                self.network, self.views = model_files.rebuild(description, weights, name)
            self.calibration = model_files.read_calibration(folder, description)
            self.skipped = model_files.skipped_in(description)  # what its run could not fit
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise damaged(description_path, error) from error
        if "fit" in self._settings.model_fields_set:
            self.preprocessing = replace(self.preprocessing, fit=self._settings.fit)
        if "window" in self._settings.model_fields_set:  # `auto` then measures the given images
            self.reader = Reader(window=self._settings.fixed_window)
        self.network.to(choose_device(device)).eval()
        self._batch = inference_batch(self.preprocessing.size)

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """Label files, folders, tables of paths, PIL images or uint8 arrays (height, width, 3)."""
        return list(self.stream(images))

    def stream(self, images: ImageLike | Iterable[ImageLike]) -> Iterator[Prediction]:
        """`predict`, with only one batch in memory at a time."""
        yield from self.stream_sources(each_image(images, self.files_in))

    def files_in(self, paths: Iterable[Path]) -> list[Path]:
        """The files that `predict` would label, of these files, folders and tables."""
        files, notes = list_images(paths, self._settings, keeps_masks=self.reader.release == FIRST)
        for text in notes:
            tell("note", text)
        return files

    def stream_sources(self, images: Iterable[Path | Image.Image]) -> Iterator[Prediction]:
        """`stream`, for single images only. A file that is missing gets an `error`."""
        sources = read_each(iter(images), self.reader, self.preprocessing)
        if self.adapt:  # it needs all of the images at once, though only their features
            yield from self._predict_together(sources)
        else:
            while predictions := self._predict_together(islice(sources, self._batch)):
                yield from predictions

    def top(self, prediction: Prediction, count: int) -> list[tuple[str, float]]:
        """The likeliest labels, each with its probability."""
        if (row := prediction.probabilities) is None:
            return []
        order = np.argsort(-row, kind="stable")[:count]
        return [(self.classes[index], float(row[index])) for index in order]

    def _predict_together(
        self, sources: Iterator[tuple[Path | None, Pixels | str]]
    ) -> list[Prediction]:
        blanks: list[Prediction] = []  # one for each source, with only its path and any error

        def readable() -> Iterator[Pixels]:
            for path, image in sources:
                blanks.append(Prediction(path, error=image if isinstance(image, str) else None))
                if not isinstance(image, str):
                    yield image

        pixels = readable()
        batches = map(np.stack, iter(lambda: list(islice(pixels, self._batch)), []))
        found = self.network.infer(batches, self.views, self.adapt, stride=1)
        if np.isnan(found.log_probabilities).any():
            raise RunError("The model gave scores that are not numbers. Restore its files.")
        labelled = self._labelled(found)
        return [
            blank if blank.error else replace(next(labelled), path=blank.path) for blank in blanks
        ]

    def _labelled(self, found: Inference) -> Iterator[Prediction]:
        assert found.features is not None
        rows, outliers = found.log_probabilities, found.outlier_scores
        calibration = self.calibration
        calibrated = calibration.soften(torch.from_numpy(rows)).exp().numpy()
        flags = calibration.is_unfamiliar(found.features).tolist() if calibration.familiar else None
        for index, row in enumerate(rows):
            yield Prediction(
                None,
                self.classes[row.argmax()],
                float(calibrated[index].max()),
                row,
                outlier_score=None if outliers is None else float(outliers[index]),
                unfamiliar=flags[index] if flags else None,
                probabilities=calibrated[index],
            )

    @property
    def scores_outliers(self) -> bool:
        """Whether its predictions have an `outlier_score`."""
        return type(self.network).outlier_scores is not Classifier.outlier_scores

    def evaluate(self, folder: Any) -> Metrics:
        """Score a `<class>/<image>` folder, a label file or a dataset, as a run scores a target."""
        path = (
            user_path(folder) if isinstance(folder, str | os.PathLike) else export_dataset(folder)
        )
        if not path.exists():
            raise InputError(f"There is no folder or file {path}. Check the path.")
        settings = with_absolute_paths(self._settings.model_copy(update={"data": str(path)}))
        found = read_own(path, settings, has_domains=False)
        number = {name_key(name): index for index, name in enumerate(self.classes)}
        known = [record for record in found.records if name_key(record.label) in number]
        labels = {cast(Path, record.image): number[name_key(record.label)] for record in known}
        skipped: dict[str, str | None] = dict(found.skipped)
        outputs, truth = [], []
        for prediction, file in zip(self.stream_sources(labels), labels, strict=True):
            if prediction.log_probabilities is None:
                skipped[str(file)] = prediction.error
            else:
                outputs.append(prediction.log_probabilities)
                truth.append(labels[file])
        if not outputs:
            raise InputError(
                f"{path} has no readable image of a class that the model knows. Give a folder "
                f"with one folder for each class: {', '.join(self.classes[:10])}."
            )
        for kind, texts in (("note", found.notes), ("warning", found.warnings)):
            for text in texts:
                tell(kind, text)
        scored = np.stack(outputs), np.array(truth)
        counts = np.bincount(truth, minlength=len(self.classes))
        return score(*scored) | {
            "auc": auc(*scored),
            "class_counts": dict(zip(self.classes, counts.tolist(), strict=True)),
            "adapted": self.adapt,
            "skipped": skipped,
            "unknown_classes": sorted({r.label for r in found.records} - {r.label for r in known}),
        }
