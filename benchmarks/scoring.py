"""Time the scores of a large test, as multiples of one softmax over the same numbers.

python benchmarks/scoring.py [IMAGES [CLASSES]]
"""

import sys
import time
from collections.abc import Callable

import numpy as np
from scipy.special import log_softmax

from fedcausal_app.diagnostics.predictions import calibration_sums, error_sums
from fedcausal_app.evaluation.metrics import auc, score


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


if __name__ == "__main__":
    images = int(sys.argv[1]) if sys.argv[1:] else 50_000
    classes = int(sys.argv[2]) if sys.argv[2:] else 1_000
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=images)
    found = log_softmax(rng.standard_normal((images, classes), np.float32), axis=1)
    unit = seconds(lambda: log_softmax(found, axis=1))
    for name, work in {
        "accuracies and loss": lambda: score(found, labels),
        "AUC": lambda: auc(found, labels),
        "the report's sums": lambda: (
            error_sums(found, labels, 1),
            calibration_sums(found, labels, np.array([1.0, 2.0]), 1),
        ),
    }.items():
        taken = seconds(work)
        print(f"{name}: {taken:.1f} CPU s, {taken / unit:.1f} softmaxes")
