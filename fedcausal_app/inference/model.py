"""A trained model, and predictions from it."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.common.events import Job, tell
from fedcausal_app.common.hardware import choose_device, choose_precision, is_quick_in
from fedcausal_app.datasets.checks.seen import find_seen, read_seen
from fedcausal_app.datasets.images.case_images import CaseImages
from fedcausal_app.datasets.images.reader import UnreadableImageError
from fedcausal_app.datasets.listing.user_data import list_cases, list_images
from fedcausal_app.datasets.records import IGNORE, Case, Collection
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.evaluation.tables import html_sentences
from fedcausal_app.inference import model_files
from fedcausal_app.inference.attended import Attention, attend
from fedcausal_app.inference.inputs import ImageSource, Read, Upload, as_case, each_image, read_each
from fedcausal_app.inference.labelled_images import (
    LabelledFiles,
    LabelledOutputs,
    identify,
    list_labelled,
)
from fedcausal_app.inference.scores import Evaluation, evaluation_of
from fedcausal_app.inference.subgroups import subgroups_of
from fedcausal_app.models import is_published, reads_feature_files
from fedcausal_app.models.adaptation import describe_adaptation
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier, Inference, inference_batch
from fedcausal_app.models.libraries.hub import at_revision
from fedcausal_app.models.quick import quicken
from fedcausal_app.models.seeding import seeded
from fedcausal_app.privacy.policy import LEAST_IMAGES
from fedcausal_app.settings.layers import absolute_backbone, reading_settings
from fedcausal_app.settings.trust import import_stored
from fedcausal_app.stored.files import damaged, user_path
from fedcausal_app.stored.run_folder import files_of_run

PathLike = str | os.PathLike[str]
ImageLike = PathLike | bytes | Image.Image | NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Prediction:
    """One image's or case's result. If it cannot be read, only `path` and `error` are set.

    A multi-label model's `label` is its `findings` joined by `|`, and it has no `confidence`.
    """

    path: Path | None
    label: str | None = None
    confidence: float | None = None
    log_probabilities: NDArray[np.float32] | None = None  # raw, in the order of `Model.classes`
    error: str | None = None
    outlier_score: float | None = None  # FOOGD's: larger for images less like the sources'
    unfamiliar: bool | None = None  # unlike any source's images; None if the model cannot tell
    probabilities: NDArray[np.float32] | None = None  # calibrated; `confidence` is the label's
    set: tuple[str, ...] | None = None  # the plausible classes, after `calibrate` with a coverage
    features: NDArray[np.float32] | None = None  # only from `Model.examine`
    adapted: bool = False  # whether `adapt` let the other images have a say
    findings: tuple[str, ...] | None = None  # those at or above their thresholds
    attention: Attention | None = None  # of a case


class Model:
    """A trained classifier, loaded from a run's folder or from its `model/`.

    It needs no training data. If its encoder is frozen or tuned, it needs that encoder's files.

    Args:
        path: The folder, or a `Model` to open again with other arguments.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        adapt: Whether predictions adapt to the images of a call. Unset: as in the run.
        backbone: Where the encoder's files are on this machine, such as `hf:local-dir:PATH`.
        trust_code: Allow importing a user's method from the model's own folder.
        settings: How images are found and read: `labels`, `columns`, `layout`, `finding`, `fit`,
            `window` and the like. `precision` replaces that in which the model was tested.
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
        settings = {key: value for key, value in settings.items() if value is not None}
        if isinstance(path, Model):  # what it was opened with holds, unless it is given anew
            device = path._device if device == "auto" else device
            adapt = path.adapt if adapt is None else adapt
            backbone, trust_code = backbone or path._backbone, trust_code or path._trusts
            settings = path._given | settings
        self._device: str = device
        self._backbone: str | None = backbone
        self._trusts: bool = trust_code
        self._given: dict[str, Any] = settings
        self.settings = reading_settings(settings)
        file = model_files.find_description(user_path(path))
        self.folder, self.spec = folder, spec = file.parent, model_files.read_description(file)
        self.task = spec.task
        if self.settings.task not in ("auto", self.task.name):
            raise InputError(f"This model is for task={self.task.name}. Unset 'task'.")
        facts = {"task": self.task.name, "case_depth": spec.reader.case_depth}
        if "case_depth" in self.settings.model_fields_set or self.settings.has_cases_named:
            del facts["case_depth"]
        self.settings = self.settings.model_copy(update=facts)
        import_stored("method", spec.method, folder, trust_code)
        if backbone and not (spec.encoder or is_published(spec.backbone)):
            raise InputError("This model holds its own backbone. Leave out --backbone.")
        self.backbone_name = absolute_backbone(backbone) if backbone else spec.backbone
        self.classes, self.skipped = list(spec.classes), list(spec.skipped)
        self.preprocessing, self.reader = spec.preprocessing, spec.reader.build()
        self.adapt: bool = bool(spec.adapt if adapt is None else adapt)
        weights = model_files.read_pinned(folder / "model.safetensors", spec.weights_sha256)
        try:
            # Building draws random weights, and must keep the caller's random state.
            with seeded(0), at_revision(spec.encoder.revision if spec.encoder else ""):
                here = spec.model_copy(update={"backbone": self.backbone_name})
                self.network, self.views = here.build(weights)
            self.calibration = model_files.read_calibration(folder, spec)
            self.site = model_files.read_site_fit(folder, spec)  # what `calibrate` added
            self.decision = spec.decision
            self.seen_folder = find_seen(folder, spec.weights_sha256)
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise damaged(file, error) from error
        if self.adapt and self.task.name != "single-label":
            raise InputError(f"A model for task={self.task.name} cannot adapt. Leave out --adapt.")
        if self.site:
            self.network.refit = self.site.refit
            if self.adapt:
                raise InputError("Adapting would undo this model's calibration. Leave out --adapt.")
        self._read_as_asked()
        chosen = choose_device(device)
        self.network.to(chosen).eval()
        self.network.precision = self._precision_on(chosen, spec.precision)
        encoder = self.network.backbone.network if self.task.has_cases else self.network.backbone
        if isinstance(encoder, Backbone):  # a model of feature files has none
            quicken(encoder, chosen, self.network.precision)
        self.batch_size = inference_batch(self.preprocessing.size)

    def _read_as_asked(self) -> None:
        """Let the given settings replace the ways in which the model's run read its images."""
        if "fit" in self.settings.model_fields_set:
            self.preprocessing = replace(self.preprocessing, fit=self.settings.fit)
        if self.settings.window == "each":  # the given images are one site's, with their own scale
            self.reader = replace(self.reader, window=None, pinned=None, measures=True)
        elif self.settings.fixed_window:
            self.reader = replace(self.reader, window=self.settings.fixed_window)
        if "microns_per_pixel" in self.settings.model_fields_set:
            self.reader = replace(self.reader, microns_per_pixel=self.settings.microns_per_pixel)

    def _precision_on(self, device: torch.device, tested: str) -> str:
        if self.settings.precision != "auto":
            return choose_precision(self.settings.precision, device)
        if is_quick_in(tested, device):
            return tested
        tell("note", f"The model was tested in {tested}, which this machine lacks. It uses fp32.")
        return "fp32"

    def __fspath__(self) -> str:
        return str(self.folder)

    def own_files(self) -> list[Path]:
        """The files of the model, of its run, and of its encoder if that lies in a folder."""
        encoder = self.backbone_name.partition(":local-dir:")[2]
        files = [*self.folder.rglob("*"), *(Path(encoder).glob("*") if encoder else ())]
        ours = [path for path in files if path.suffix not in (".csv", ".html", ".onnx")]
        return ours + files_of_run(self.folder.parent)

    def sentences(self) -> list[str]:
        """How it is calibrated, and what it lacks."""
        return [*(self.site.summary.sentences() if self.site else ()), *self.skipped]

    def _repr_html_(self) -> str:
        return html_sentences([f"A model of {', '.join(self.classes)}.", *self.sentences()])

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """Label files or their bytes, folders, tables of paths, PIL images or uint8 arrays.

        A model of cases gives an answer for each case among the paths, or one for all other images.
        """
        return list(self.stream(images))

    def stream(self, images: ImageLike | Iterable[ImageLike]) -> Iterator[Prediction]:
        """`predict`, with only one batch in memory at a time."""
        with self.sources_of(images) as sources:
            yield from self.stream_sources(sources)

    @contextmanager
    def sources_of(self, images: Any) -> Iterator[Iterable[ImageSource]]:
        """The images or the cases in whatever `predict` was given."""
        if not self.task.has_cases:
            yield each_image(images, self.files_in)
            return
        given = list(each_image(images, lambda paths: paths))
        paths = [source for source in given if isinstance(source, Path)]
        others = [source for source in given if isinstance(source, Upload | Image.Image)]
        with as_case((f"image {n}", image) for n, image in enumerate(others)) as case:
            yield [*(self.files_in(paths) if paths else ()), *([case] if others else ())]

    def files_in(self, paths: Iterable[Path]) -> Sequence[Path | Case]:
        """The files or the cases that `predict` would label, of these files, folders and tables."""
        listing = list_cases if self.task.has_cases else list_images
        files, notes = listing(list(paths), self.settings)
        for text in notes:
            tell("note", text)
        return files

    def stream_sources(self, images: Iterable[ImageSource]) -> Iterator[Prediction]:
        """`stream`, for single images only. A file that is missing gets an `error`."""
        return (replace(result, features=None) for _, result in self.examine(self.read(images)))

    def read(self, images: Iterable[ImageSource], finds_flaws: bool = False) -> Iterator[Read]:
        """Decode images as this model takes them."""
        return read_each(iter(images), self.reader, self.preprocessing, finds_flaws)

    def examine(self, images: Iterable[Read]) -> Iterator[tuple[Read, Prediction]]:
        """Predict decoded images, with their features. Each `Read` comes back without pixels."""
        if self.task.has_cases:
            yield from map(self._predict_case, images)
            return
        images = iter(images)
        size = None if self.adapt else self.batch_size  # adapting needs all features at once
        while results := self._predict_together(islice(images, size)):
            yield from results

    def top(self, prediction: Prediction, count: int) -> list[tuple[str, float]]:
        """The label and then the likeliest others, each with its probability."""
        if (row := prediction.probabilities) is None:
            return []
        order = np.lexsort((-row, np.array(self.classes) != prediction.label))[:count]
        return [(self.classes[index], float(row[index])) for index in order]

    def _predict_case(self, read: Read) -> tuple[Read, Prediction]:
        if not read.case:
            return read, Prediction(read.path, error=read.error)
        try:
            self._check_kind(read.case)
            mean, attention = attend(self.network, read.case, self.preprocessing, self.batch_size)
        except UnreadableImageError as error:
            return read._replace(error=error.reason), Prediction(read.path, error=error.reason)
        # A case of that one vector gives the same answer.
        ((read, result),) = self._predict_together(
            iter([read._replace(pixels=cast(Any, mean[None]))])
        )
        return read, replace(result, attention=attention)

    def _check_kind(self, case: CaseImages) -> None:
        wanted = self.spec.backbone if reads_feature_files(self.spec.backbone) else "images"
        if (found := case.encoder() or "images") != wanted:
            raise UnreadableImageError(Path(case.case.name), f"it has {found}, and not {wanted}")

    def _predict_together(self, images: Iterator[Read]) -> list[tuple[Read, Prediction]]:
        seen: list[Read] = []

        def readable() -> Iterator[Pixels]:
            for image in images:
                seen.append(image._replace(pixels=None))
                if image.pixels is not None:
                    yield image.pixels

        pixels = readable()
        batches = map(np.stack, iter(lambda: list(islice(pixels, self.batch_size)), []))
        inferred = self.network.infer(batches, self.views, self.adapt, stride=1)
        if np.isnan(inferred.log_probabilities).any():
            raise RunError("The model gave scores that are not numbers. Restore its files.")
        if self.adapt and seen:
            tell("note", describe_adaptation(inferred.adaptation))
        predictions = self._predictions(inferred)
        return [
            (image, Prediction(image.path, error=image.error))
            if image.error
            else (image, replace(next(predictions), path=image.path))
            for image in seen
        ]

    def _predictions(self, inferred: Inference) -> Iterator[Prediction]:
        assert inferred.features is not None
        rows, outliers = inferred.log_probabilities, inferred.outlier_scores
        calibration, features = self.calibration, inferred.features.float().cpu()
        logs = calibration.soften(torch.from_numpy(rows))
        calibrated, labels = logs.exp().numpy(), self.decision.labels(logs).tolist()
        flags = calibration.is_unfamiliar(features).tolist() if calibration.familiar else None
        sets = self.decision.sets(logs).tolist() if self.gives_sets else None
        for index, label in enumerate(labels):
            findings = tuple(compress(self.classes, label)) if self.task.is_multi_label else None
            yield Prediction(
                None,
                self.classes[label] if findings is None else "|".join(findings),
                float(calibrated[index, label]) if findings is None else None,
                rows[index],
                outlier_score=None if outliers is None else float(outliers[index]),
                unfamiliar=flags[index] if flags else None,
                probabilities=calibrated[index],
                set=tuple(compress(self.classes, sets[index])) if sets else None,
                features=features[index].numpy(),
                adapted=inferred.adaptation > 0,
                findings=findings,
            )

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability from which each finding is in the label. Empty for other tasks."""
        return dict(zip(self.classes, map(math.exp, self.decision.thresholds), strict=False))

    @property
    def gives_sets(self) -> bool:
        """Whether its predictions have a `set`."""
        return self.decision.least_plausible is not None

    @property
    def scores_outliers(self) -> bool:
        """Whether its predictions have an `outlier_score`."""
        return type(self.network).outlier_scores is not Classifier.outlier_scores

    def evaluate(self, folder: Any, by: str | Iterable[str] = ()) -> Evaluation:
        """Score a `<class>/<image>` folder, a label file or a dataset, as a run scores a target.

        `by` names columns of a label file, whose subgroups are scored too.
        """
        return self.score_labelled(folder, by)[0]

    def score_labelled(
        self, folder: Any, by: str | Iterable[str] = (), with_features: bool = False
    ) -> tuple[Evaluation, LabelledFiles, LabelledOutputs]:
        """`evaluate`'s result, with the files that it scored and the model's outputs for them."""
        listed = self.list_labelled(folder)
        columns = {
            name: subgroups_of(listed, name) for name in ([by] if isinstance(by, str) else by)
        }
        files = self.identify(listed).to_score()
        images = self.examine_labelled(files, with_features)
        evaluation = self.score(images)
        ignored = [word for word, name in self.settings.labels.items() if name == IGNORE]
        evaluation.update(skipped=files.skipped, unknown_classes=ignored, left_out=files.left_out)
        for column, (of_image, names) in columns.items():
            subgroups = np.array([of_image.get(path) for path in files.paths], object)
            evaluation.setdefault("by", {})[column] = {
                name: self._score_subgroup(part)
                for name in names
                if len(part := images.take(subgroups == name))
            }
        return evaluation, files, images

    def _score_subgroup(self, images: LabelledOutputs) -> dict[str, Any]:
        return self.score(images, LEAST_IMAGES) if len(images) >= LEAST_IMAGES else {"hidden": True}

    def score(self, images: LabelledOutputs, least: int = 1) -> Evaluation:
        """Score these outputs of the model. Counts and rates of under `least` images are hidden."""
        return evaluation_of(images, self.classes, self.calibration, self.decision, least)

    def list_labelled(self, folder: Any) -> Collection:
        """The labelled files of a folder, a label file or a dataset. None is read yet."""
        return list_labelled(folder, self.settings, self.classes)

    def identify(self, listed: Collection) -> LabelledFiles:
        """The readable ones, with their patients and with what the model's run did with each."""
        seen = list(read_seen(self.seen_folder)) if self.seen_folder else []
        return identify(listed, self.settings, self.classes, self.reader, seen)

    def examine_labelled(self, files: LabelledFiles, with_features: bool = True) -> LabelledOutputs:
        """The model's outputs for labelled files."""
        logs, features, is_adapted = [], [], False
        job = Job("Predicting", len(files))
        for _, result in self.examine(self.read(files.paths)):
            job.advance(1)
            if result.error:
                raise InputError(f"{result.path} changed while it was read ({result.error}).")
            logs.append(result.log_probabilities)
            features.append(result.features if with_features else ())
            is_adapted = result.adapted
        outputs = np.array(logs), np.array(features)
        return LabelledOutputs(*outputs, files.labels, files.units, files.has_groups, is_adapted)
