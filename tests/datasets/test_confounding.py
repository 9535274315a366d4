"""Where one site has most of a class."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from support import QUICK, call_main

import fedcausal_app
from fedcausal_app.clients.training import plan_batches
from fedcausal_app.datasets import Split
from fedcausal_app.datasets.checks.classes import find_confounding
from fedcausal_app.datasets.splits.partitions import balanced_sample, cell_weights
from fedcausal_app.settings import Settings


@pytest.fixture
def confounded():
    """A site shows in red, and plainly. The class shows in green, through noise."""
    rng = np.random.default_rng(0)
    counts = {"a": (150, 15), "b": (15, 150), "new": (100, 100)}
    for site, red in (("a", 60), ("b", 200), ("new", 200)):
        for label, count in enumerate(counts[site]):
            Path("images", site, str(label)).mkdir(parents=True)
            for index in range(count):
                colour = [red, rng.normal(110 + 30 * label, 15), 128]
                pixels = np.clip(rng.normal(colour, 2, (4, 4, 3)), 0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(f"images/{site}/{label}/{index}.png")
    return "images"


def test_the_figure_is_that_of_guessing_from_the_site():
    counts = {"a": {"x": 90, "y": 10, "z": 5}, "b": {"x": 10, "y": 30}, "c": {"y": 10, "z": 20}}
    guess = {"a": "x", "b": "y", "c": "z"}
    pairs = [(c, guess[s]) for s, own in counts.items() for c, n in own.items() for _ in range(n)]
    found = find_confounding(counts)
    assert found["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(*zip(*pairs, strict=True))
    )
    assert found["homes"] == {"x": "a", "y": "b", "z": "c"}


def test_unequal_sizes_rare_classes_and_chance_are_no_confounding():
    assert not find_confounding({"a": {"x": 900, "y": 30}, "b": {"x": 90, "y": 4}})
    assert not find_confounding({"a": {"x": 3, "y": 1}, "b": {"x": 1, "y": 3}})
    assert not find_confounding({"a": {"x": 0, "y": 0}, "b": {"x": 0}})


def test_inspect_says_so(confounded, domains, capsys, monkeypatch):
    assert (
        "Site and class are confounded" in call_main(capsys, monkeypatch, "inspect", confounded)[1]
    )
    assert fedcausal_app.inspect(domains)["confounding"] is None


@pytest.mark.parametrize("secure", [False, True])
def test_equal_cells_keep_the_closed_form_from_learning_the_site(confounded, secure):
    settings = QUICK | {"data": confounded, "target": "new", "backbone": "mlp", "image_size": 4}
    settings |= {"rounds": 0, "fedcausal": {"weight": 0, "penalty": 0.01}}
    weighted, plain = (
        fedcausal_app.run(**settings, **more, secure_aggregation=secure).result
        for more in ({}, {"balance": "none"})
    )
    assert plain["tests"]["new"]["accuracy"] < 0.65
    assert weighted["tests"]["new"]["accuracy"] > 0.75
    assert any("confounded" in text for text in weighted["warnings"]) != secure  # counts are hidden


def test_sampling_gives_the_classes_nearly_equal_shares_but_not_a_single_image():
    labels = np.repeat([0, 1, 2], [900, 60, 1])
    settings, rng = Settings.from_flat({"local-steps": 200}), np.random.default_rng(0)
    drawn = np.concatenate(list(plan_batches(len(labels), settings, rng, cell_weights(labels))))
    assert np.bincount(labels[drawn]) / len(drawn) == pytest.approx([0.45, 0.43, 0.11], abs=0.02)

    sample = balanced_sample(Split(labels, np.arange(len(labels)), labels), 101)
    assert np.bincount(sample.labels).tolist() == [50, 50, 1]
