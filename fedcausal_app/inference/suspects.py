"""A model's errors, in order of how likely it is the label that is wrong."""

from typing import NamedTuple

import numpy as np
import torch

from fedcausal_app.inference.labelled_images import LabelledOutputs
from fedcausal_app.inference.model import Model
from fedcausal_app.inference.recalibration import cross_validated


class Suspect(NamedTuple):
    """An image whose label is not the model's answer."""

    row: int
    predicted: int
    plausibility: float  # of its label


def find_suspects(model: Model, images: LabelledOutputs) -> list[Suspect]:
    """The errors, with the least plausible label first.

    At a new site the model is often sure and wrong. So a label is judged by the model as the other
    patients' labels correct it, as in confident learning (Northcutt, Jiang and Chuang, 2021).
    """
    calibrated = model.calibration.soften(torch.from_numpy(images.log_probabilities))
    predicted = model.decision.labels(calibrated).numpy()
    if not len(errors := np.flatnonzero(predicted != images.labels)):
        return []
    logs = cross_validated(images, model.calibration.temperature, None, np.random.default_rng(0))
    plausibility = np.exp(logs[np.arange(len(images)), images.labels])
    return [
        Suspect(int(row), int(predicted[row]), float(plausibility[row]))
        for row in errors[np.argsort(plausibility[errors], kind="stable")]
    ]
