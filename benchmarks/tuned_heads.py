"""Score the heads of finished, tuned runs of `fedcausal` at their targets, each by itself.

    python benchmarks/tuned_heads.py RUN...

It encodes each target once. Beside the model are its trained and its solved head.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from paired import print_table
from sklearn.metrics import balanced_accuracy_score

import fedcausal_app
from fedcausal_app.common.arrays import select
from fedcausal_app.datasets import open_data
from fedcausal_app.methods.closed_form import head_inputs
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.stored.arrays import read_arrays


def scores_by_head(run: Path) -> dict[str, dict[tuple[str, str], float]]:
    settings, model = resolve({"config": run / "config.yaml"}), fedcausal_app.load(run, "cpu")
    data = open_data(settings)
    (target,) = data.targets
    site = data.load(target, model.preprocessing)
    split = site.splits[target].relabel(site.classes, model.classes).without_copies()
    features = model.network.infer(split.chunks(model.batch_size), model.views, stride=1).features
    assert features is not None
    inputs = head_inputs([features]).numpy()

    stored = read_arrays(run / "checkpoint" / f"round-{settings.rounds:06}.safetensors")
    mean, trained = (
        inputs @ weights["head.weight"].T + weights["head.bias"]
        for weights in (select(stored, "weights"), select(stored, "memory/average"))
    )
    logits = {"their mean": mean, "trained head": trained, "solved head": 2 * mean - trained}
    key = Path(settings.data).stem, target
    return {
        name: {key: 100 * balanced_accuracy_score(split.labels, np.argmax(scores, axis=1))}
        for name, scores in logits.items()
    }


if __name__ == "__main__":
    rows: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for folder in sys.argv[1:]:
        for head, scores in scores_by_head(Path(folder)).items():
            rows[head] |= scores
    print_table(rows)
