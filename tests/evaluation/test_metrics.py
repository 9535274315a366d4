import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcausal_app.datasets import Split
from fedcausal_app.evaluation.metrics import auc, score, score_split
from fedcausal_app.evaluation.selection import is_better, mean_over_sites


@pytest.mark.filterwarnings("error")
@given(st.integers(0, 999), st.integers(2, 6), st.integers(2, 40))
def test_scores_agree_with_independent_ones(seed, classes, count):
    rng = np.random.default_rng(seed)
    probabilities, labels = rng.dirichlet(np.ones(classes), count), rng.integers(0, classes, count)
    predicted, present = probabilities.argmax(axis=1), np.unique(labels)
    right = predicted == labels
    f1 = [2 * right[labels == c].sum() / (sum(labels == c) + sum(predicted == c)) for c in present]
    assert score(np.log(probabilities), labels) == pytest.approx(
        {
            "accuracy": right.sum() / count,
            "balanced_accuracy": np.mean([right[labels == c].mean() for c in present]),
            "macro_f1": np.mean(f1),
            "loss": -np.log(probabilities[np.arange(count), labels]).mean(),
            "count": count,
        }
    )
    ranked_right = [
        (probabilities[labels == c, c][:, None] > probabilities[labels != c, c]).mean()
        for c in (present if len(present) > 1 else [])
    ]
    expected = pytest.approx(np.mean(ranked_right)) if ranked_right else None
    assert auc(np.log(probabilities), labels) == expected


def test_auc_ranks_predictions_whose_probabilities_round_to_one():
    log_probabilities = np.float32([[-margin, 0] for margin in (30, 40, 50, 60)])
    assert auc(log_probabilities, np.array([0, 0, 1, 1])) == 1


def test_auc_takes_ties_and_probabilities_of_zero():
    certain, even = [0, -np.inf], np.log([0.5, 0.5])
    assert auc(np.float32([certain, even, even, certain[::-1]]), np.array([0, 0, 1, 1])) == 0.875


@pytest.mark.filterwarnings("error")
def test_one_image_of_each_of_many_classes_gives_no_warning():
    log_probabilities, labels = np.log(np.eye(30) * 0.7 + 0.01), np.arange(30)
    assert score(log_probabilities, labels)["macro_f1"] == auc(log_probabilities, labels) == 1


def test_worst_and_minority_accuracy():
    masks = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]], dtype=bool)
    split = Split(None, np.arange(4), np.array([0, 0, 1, 0]), tuple(masks[:3]), masks[3])
    scores = score_split(np.log([[0.9, 0.1]] * 4), split)
    assert (scores["worst_accuracy"], scores["minority_accuracy"]) == (2 / 3, 0)


def test_every_site_counts_once_and_ties_go_to_the_lower_loss():
    mean = mean_over_sites([{"accuracy": 1.0, "count": 1}, {"accuracy": 0.5, "count": 99}])
    assert mean == {"accuracy": 0.75, "count": 100}
    best = {"accuracy": 0.1 + 0.2, "loss": 1.0}
    assert is_better({"accuracy": 0.3, "loss": 0.9}, best)
    assert is_better({"accuracy": 0.31, "loss": 9.0}, best)
    assert not is_better(best, best)
