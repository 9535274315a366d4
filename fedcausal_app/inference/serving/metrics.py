"""What a server tells Prometheus. It keeps the latest images' features, and no image."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.process_collector import ProcessCollector

from fedcausal_app.diagnostics.sums import Floats
from fedcausal_app.inference.drift import (
    can_monitor,
    is_testable,
    measure_drift,
    one_for_each_patient,
    stuck_share,
)
from fedcausal_app.inference.inputs import Read
from fedcausal_app.inference.model import Model, Prediction

_WINDOW = 200  # images


class ServerMetrics:
    """One server's counters, in a registry of their own."""

    def __init__(self, model: Model) -> None:
        self._model, self._registry = model, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        common: dict[str, Any] = {"namespace": "fedcausal", "registry": self._registry}
        self._predictions = Counter("predictions", "Images, by their label.", ["label"], **common)
        self._unfamiliar = Counter("unfamiliar", "Images that the model flagged.", **common)
        self._batches = Counter("batches", "Passes of the model.", **common)
        text = "Answers to requests for a prediction."
        self.responses = Counter("responses", text, ["status"], **common)
        self.seconds = Histogram("request_seconds", "The time of such a request.", **common)
        text = "1 if the latest images have drifted, and NaN while that is not known."
        self._drift = Gauge("drift", text, **common)
        self._distance = Gauge("drift_distance", "How far: 0 is no difference.", **common)
        self._window = Gauge("drift_images", "How many images these two are of.", **common)
        for name in model.classes:
            self._predictions.labels(name)
        self._latest: deque[tuple[Read, Floats]] = deque(maxlen=_WINDOW)

    def observe(self, batch: Sequence[tuple[Read, Prediction]]) -> None:
        """Count a batch."""
        self._batches.inc()
        for image, prediction in batch:
            if prediction.features is None:  # a case that could not be read to its end
                continue
            for name in [prediction.label] if prediction.findings is None else prediction.findings:
                self._predictions.labels(name).inc()
            self._unfamiliar.inc(bool(prediction.unfamiliar))
            self._latest.append((image, prediction.features.copy()))

    def exposition(self) -> bytes:
        """All metrics in Prometheus's text format. Drift is tested now."""
        window = self._latest.copy()
        latest, stuck = one_for_each_patient(window), stuck_share([image for image, _ in window])
        drift = {"drift": math.nan, "distance": math.nan}
        if is_testable(latest, stuck) and can_monitor(self._model):
            drift = measure_drift(self._model, latest, stuck)
        self._drift.set(drift["drift"])
        self._distance.set(drift["distance"])
        self._window.set(len(latest))
        return generate_latest(self._registry)
