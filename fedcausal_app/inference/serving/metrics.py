"""What a server tells Prometheus. It keeps the latest images' features, and no image."""

from collections import deque
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.process_collector import ProcessCollector

from fedcausal_app.inference.model import Model, Prediction
from fedcausal_app.inference.monitoring import (
    LEAST_IMAGES,
    STUCK_SHARE,
    Seen,
    can_monitor,
    measure_drift,
    one_for_each_patient,
    stuck_share,
)
from fedcausal_app.inference.reading import Read

_WINDOW = 200  # images


class Metrics:
    """One server's counters, in a registry of their own."""

    def __init__(self, model: Model) -> None:
        self._model, self._registry = model, CollectorRegistry()
        ProcessCollector(registry=self._registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"fedcausal_{name}", text, labels, registry=self._registry)

        self._predictions = counter("predictions", "Images, by their label.", "label")
        self._unfamiliar = counter("unfamiliar", "Images that the model flagged.")
        self._batches = counter("batches", "Passes of the model.")
        self.responses = counter("responses", "Answers to requests for a prediction.", "status")
        self.seconds = Histogram(
            "fedcausal_request_seconds", "The time of such a request.", registry=self._registry
        )
        self._drift, self._distance, self._window = (
            Gauge(f"fedcausal_{name}", text, registry=self._registry)
            for name, text in (
                ("drift", "1 if the latest images have drifted, and NaN while that is not known."),
                ("drift_distance", "How far: 0 is no difference."),
                ("drift_images", "How many images these two are of."),
            )
        )
        for name in model.classes:
            self._predictions.labels(name)
        self._latest: deque[tuple[Read, Seen]] = deque(maxlen=_WINDOW)

    def observe(self, batch: Sequence[tuple[Read, Prediction]]) -> None:
        """Count a batch."""
        self._batches.inc()
        for image, prediction in batch:
            assert prediction.features is not None
            self._predictions.labels(prediction.label).inc()
            self._unfamiliar.inc(bool(prediction.unfamiliar))
            self._latest.append((image, Seen(image.patient, prediction.features.copy())))

    def exposition(self) -> bytes:
        """All metrics in Prometheus's text format. Drift is tested now."""
        window = self._latest.copy()
        latest = one_for_each_patient({one.digest + one.patient: seen for one, seen in window})
        stuck = stuck_share([one for one, _ in window]) if len(window) >= LEAST_IMAGES else 0.0
        drift = distance = float("nan")
        if (len(latest) >= LEAST_IMAGES or stuck >= STUCK_SHARE) and can_monitor(self._model):
            found = measure_drift(self._model, latest, stuck)
            drift, distance = found["drift"], found["distance"]
        self._drift.set(drift)
        self._distance.set(distance)
        self._window.set(len(latest))
        return generate_latest(self._registry)
