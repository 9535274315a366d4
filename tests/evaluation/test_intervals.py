import numpy as np
import pytest
from scipy.stats import binom, bootstrap
from sklearn.metrics import recall_score

from fedcausal_app.evaluation.intervals import Answers, estimate

RNG = np.random.default_rng(0)
LABELS = (RNG.random(300) < 0.2).astype(np.int64)
FIRST = RNG.random(300) < 0.7 + 0.15 * LABELS
SECOND = FIRST ^ (RNG.random(300) < 0.1)


def answers(right, units=None):
    return Answers(np.arange(len(right)) if units is None else units, LABELS[: len(right)], right)


def balanced(labels, right):
    return (right[labels == 0].mean() + right[labels == 1].mean()) / 2


def test_a_paired_difference_has_scipys_interval():
    found = estimate([[answers(FIRST)]], True, minus=[[answers(SECOND)]])
    expected = bootstrap(
        (LABELS, FIRST, SECOND),
        lambda labels, first, second: balanced(labels, first) - balanced(labels, second),
        paired=True,
        vectorized=False,
        method="percentile",
        rng=1,
    ).confidence_interval
    assert (found.low, found.high) == pytest.approx(expected, abs=0.006)
    scores = [
        recall_score(LABELS, np.where(right, LABELS, 1 - LABELS), average="macro")
        for right in (FIRST, SECOND)
    ]
    assert found.value == pytest.approx(scores[0] - scores[1])


def test_an_accuracy_has_the_binomial_distributions_interval():
    found = estimate([[answers(FIRST)]], False)
    expected = np.array(binom.interval(0.95, len(FIRST), FIRST.mean())) / len(FIRST)
    assert (found.low, found.high) == pytest.approx(expected, abs=0.004)


@pytest.mark.filterwarnings("error")
def test_a_tiny_test_has_an_interval():
    assert estimate([[answers(np.ones(1, bool))]], True) == pytest.approx((1, 0.207, 1), abs=1e-3)
    apart = [[answers(np.array([right]), np.array([right], int))] for right in (True, False)]
    assert estimate(apart, False) == (0.5, 0, 1)  # many draws miss one seed's only image


def test_a_patients_images_count_as_one_draw():
    right, patients = np.repeat(FIRST[:30], 10), np.repeat(np.arange(30), 10)
    by_patient = estimate([[answers(right, patients)]], False)
    assert by_patient == pytest.approx(estimate([[answers(FIRST[:30])]], False))
    by_image = estimate([[answers(right)]], False)
    assert by_patient.high - by_patient.low > 2.5 * (by_image.high - by_image.low)


def test_seeds_that_agree_are_as_uncertain_as_one_and_those_that_differ_more():
    one = estimate([[answers(FIRST)]], False)
    assert estimate([[answers(FIRST)]] * 2, False) == pytest.approx(one, abs=0.01)
    apart = estimate([[answers(FIRST)], [answers(~FIRST)]], False)
    assert apart.high - apart.low > 0.4


def test_no_error_among_few_images_is_no_certainty():
    perfect = [[answers(np.ones(84, bool))]] * 2
    assert estimate(perfect, False) == pytest.approx((1, 0.956, 1), abs=1e-3)
    assert estimate(perfect, False, minus=perfect) == pytest.approx((0, -0.044, 0.044), abs=1e-3)
