"""A rare class counts in the kept round, the closed form, the warnings and the tables."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binom
from support import QUICK, call_main, rounds_of

import fedcausal_app
from fedcausal_app.diagnostics.predictions import is_guessing

KEYS = {"auto": "balanced_accuracy", "accuracy": "accuracy", "auc": "auc"}


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """Nine images in ten are normal. The others have a faint bright patch."""
    root, rng = tmp_path_factory.mktemp("rare"), np.random.default_rng(0)
    for site in "abc":
        for label, count in (("normal", 180), ("rare", 20)):
            (root / site / label).mkdir(parents=True)
            for index in range(count):
                pixels = rng.normal(110, 5, (8, 8, 3))
                pixels[2:6, 2:6] += rng.normal(20 * (label == "rare"), 12)
                Image.fromarray(pixels.astype(np.uint8)).save(root / site / label / f"{index}.png")
    return QUICK | {"data": root, "target": "c", "backbone": "mlp", "image_size": 8}


@pytest.mark.parametrize("by", KEYS)
def test_the_kept_round_is_the_best_by_the_chosen_score(rare, by):
    run = fedcausal_app.run(**rare | {"rounds": 3, "local_steps": 8}, select_by=by, lr=0.01)
    best = max(record["validation"][KEYS[by]] for record in rounds_of(run))
    assert run.result["validation"][KEYS[by]] == best
    ignores_the_rare = any("never predicts 'rare'" in text for text in run.result["warnings"])
    if by == "auto":
        assert run.result["tests"]["c"]["balanced_accuracy"] > 0.7
        assert not ignores_the_rare


def test_a_model_of_one_answer_gets_warnings_and_balanced_accuracy_leads(rare, capsys, monkeypatch):
    run = fedcausal_app.run(**rare | {"report": True, "progress": True}, method="fedavg")
    output = capsys.readouterr().out
    for fault in ("never predicts 'rare'", "is no better than guessing"):
        warning = f"The kept model of fedavg {fault} on source validation, test c."
        assert warning in run.result["warnings"]
        assert warning in output
    assert output.index("Balanced") < output.index("Accuracy")
    first, *_ = json.loads((run.folder / "report.json").read_text())["facts"]
    assert (first["label"], first["value"]) == ("Balanced accuracy at unseen sites", "50.0%")
    assert "| | Balanced accuracy | Accuracy |" in (run.folder / "model/README.md").read_text()
    output = call_main(capsys, monkeypatch, "evaluate", run.folder, rare["data"] / "c")[1]
    assert output.index("Balanced") < output.index("Accuracy")


def test_a_grid_is_picked_and_shown_by_balanced_accuracy(rare):
    grid = {"fedcausal.closed-form": [False, True]}
    done = fedcausal_app.compare(**rare, methods="fedcausal", grid=grid, out="out")
    results = [json.loads(path.read_text()) for path in Path("out/runs").glob("*/result.json")]
    trained, closed = sorted(results, key=lambda result: -result["validation"]["accuracy"])
    assert trained["validation"]["balanced_accuracy"] < closed["validation"]["balanced_accuracy"]
    assert done.records[0]["chosen"] == "fedcausal.closed-form=True"
    score = f"{100 * closed['tests']['c']['balanced_accuracy']:.1f}"
    assert f"balanced accuracy by test\n\n| Method | c |\n|---|--:|\n| fedcausal | {score} |" in (
        Path("out/table.md").read_text()
    )


def test_guessing_ends_where_the_binomial_distribution_says():
    counts, edge = np.array([500, 500]), binom.ppf(0.95, 1000, 0.5)
    assert is_guessing(counts, np.array([250, edge - 252]))
    assert not is_guessing(counts, np.array([250, edge - 248]))
