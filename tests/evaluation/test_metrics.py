import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedcausal_app.datasets import Split
from fedcausal_app.evaluation.metrics import auc, score, score_split
from fedcausal_app.evaluation.selection import is_better, mean_over_sites


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(0, 999), st.integers(2, 6), st.integers(2, 40))
def test_scores_agree_with_independent_ones(seed, classes, count):
    rng = np.random.default_rng(seed)
    probabilities, labels = rng.dirichlet(np.ones(classes), count), rng.integers(0, classes, count)
    predicted, present = probabilities.argmax(axis=1), np.unique(labels)
    assert score(np.log(probabilities), labels) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, labels=present, average="macro"),
            "loss": metrics.log_loss(labels, probabilities, labels=range(classes)),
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
