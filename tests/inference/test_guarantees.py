"""The statistics of `evaluate`, `calibrate` and `monitor`, against other computations."""

from dataclasses import replace

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from scipy.spatial.distance import cdist, pdist
from scipy.special import log_expit, log_softmax, logsumexp
from scipy.stats import beta, binomtest
from sklearn.linear_model import LogisticRegression

from fedcausal_app import InputError
from fedcausal_app.datasets.types import UNKNOWN
from fedcausal_app.evaluation.intervals import class_rates, proportion
from fedcausal_app.inference.drift import energy_test
from fedcausal_app.inference.goals import Goals, conformal_limit, sensitive_threshold
from fedcausal_app.inference.labelled_images import LabelledOutputs
from fedcausal_app.inference.recalibration import assign_roles, corrected, fit_site
from fedcausal_app.inference.score_fit import _regress, fit_scores

CLASSES = ["a", "b", "c"]


def site(count, seed, bias=(3, 0, 0), in_scores=1.5, in_features=0.0):
    """Images whose class shows in the model's scores, in its features, or in both."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(count) % 3)
    logits = in_scores * np.eye(3)[labels] + rng.normal(size=(count, 3)) + bias
    features = in_features * np.eye(3, 12)[labels] + rng.normal(size=(count, 12)) + 3
    logs = log_softmax(logits, axis=1).astype(np.float32)
    return LabelledOutputs(logs, features.astype(np.float32), labels, np.arange(count))


def with_labels(images, count):
    return replace(images, labels=np.where(np.arange(len(images)) < count, images.labels, UNKNOWN))


@pytest.mark.parametrize(("count", "coverage"), [(50, 0.9), (99, 0.9), (41, 0.8), (200, 0.95)])
def test_sets_are_within_one_rank_of_mapies(count, coverage):
    train, held, new = (site(n, seed, in_features=2) for seed, n in enumerate((90, count, 500)))
    model = LogisticRegression().fit(train.features, train.labels)
    mapie = SplitConformalClassifier(model, coverage, "lac", prefit=True)
    theirs = mapie.conformalize(held.features, held.labels).predict_set(new.features)[1][..., 0]
    scores = model.predict_proba(held.features)[np.arange(count), held.labels]
    limit = conformal_limit(scores, coverage)
    probabilities = model.predict_proba(new.features)
    # MAPIE rounds its quantile up, which can take the next score.
    below = max(scores[scores < limit], default=limit)
    assert any(np.array_equal(probabilities >= one - 1e-8, theirs) for one in (limit, below))


@pytest.mark.parametrize("count", [59, 60, 93, 200])
def test_the_threshold_is_the_highest_that_keeps_its_confidence(count):
    rank = sensitive_threshold(np.arange(1, count + 1), 0.95, 0.95)
    # The share of positives below the k-th lowest of n has the law Beta(k, n + 1 - k).
    assert beta.cdf(0.05, rank, count + 1 - rank) >= 0.95 > beta.cdf(0.05, rank + 1, count - rank)


@pytest.mark.parametrize("unlabelled", [0, 60])
def test_promises_hold_over_many_samples(unlabelled):
    new, goals = site(6000, 999), Goals(positive="b", sensitivity=0.8, confidence=0.9, coverage=0.9)
    sensitivities, coverages = [], []
    for seed in range(40):
        fit = fit_site(with_labels(site(90 + unlabelled, seed), 90), CLASSES, 1.0, goals)
        logs, decision = corrected(fit.refit, new), fit.summary.decision(CLASSES)
        sensitivities.append((decision.labels(logs).numpy()[new.labels == 1] == 1).mean())
        coverages.append(decision.sets(logs).numpy()[np.arange(6000), new.labels].mean())
    assert np.mean(np.array(sensitivities) >= 0.8) >= 0.85
    assert 0.89 < np.mean(coverages) < 0.96


def test_no_patient_both_fits_and_sets_a_limit():
    labels, units = np.arange(240) % 3, np.arange(240) // 4
    roles = assign_roles(labels, units, Goals(positive="a", sensitivity=0.8, coverage=0.9), 0)
    assert len(roles.fit)
    assert not {*units[roles.fit]} & {*units[roles.threshold], *units[roles.sets]}
    assert all(len({*units[held]}) == len(held) for held in (roles.threshold, roles.sets))
    with pytest.raises(InputError, match=r"needs 99 patient.* there are 60\. Label 39 more"):
        assign_roles(labels, units, Goals(coverage=0.99), None)


def test_a_held_out_patients_unlabelled_images_fit_nothing():
    labels, units = np.where(np.arange(120) % 2, UNKNOWN, np.arange(120) % 3), np.arange(120) // 2
    roles = assign_roles(labels, units, Goals(coverage=0.9), None)
    assert UNKNOWN in labels[roles.fit]
    assert UNKNOWN not in labels[roles.sets]
    assert not {*units[roles.fit]} & {*units[roles.sets]}


def accuracy(images, refit=None):
    logs = corrected(refit, images).numpy() if refit else images.log_probabilities
    return np.mean(logs.argmax(axis=1) == images.labels)


@pytest.mark.parametrize(("in_scores", "in_features"), [(2.5, 0), (0.3, 3)])
def test_labels_mend_a_bias_and_teach_what_only_the_features_show(in_scores, in_features):
    own, new = (site(n, n, in_scores=in_scores, in_features=in_features) for n in (100, 2000))
    assert accuracy(new) < 0.7
    assert accuracy(new, fit_scores(own, 1.0)) > 0.88


def skewed(images, count):
    """Nine in ten are of the first class."""
    first = images.labels == 0
    return images.take(np.r_[np.flatnonzero(first)[: 9 * count], np.flatnonzero(~first)[:count]])


@pytest.mark.parametrize(("bias", "least_gain"), [((0, 0, 0), -0.03), ((0, 3, 0), 0.15)])
def test_shares_tell_a_bias_from_uneven_classes(bias, least_gain):
    own, new = (site(n, n, bias, in_scores=2.5, in_features=1.5) for n in (600, 2000))
    unlabelled = with_labels(skewed(own, 20), 0)
    told = fit_scores(unlabelled, 1.0, np.array([0.9, 0.05, 0.05]))
    assert accuracy(new, told) - accuracy(new) > least_gain
    assert accuracy(new, fit_scores(unlabelled, 1.0)) == accuracy(new)


def test_labels_of_one_class_change_no_answer_and_prove_nothing():
    own, new = (site(n, n, (0, 0, 0), in_features=1) for n in (300, 2000))
    fit = fit_site(with_labels(skewed(own, 10), 30), CLASSES, 1.0, Goals())
    assert accuracy(new, fit.refit) == pytest.approx(accuracy(new), abs=0.02)
    assert fit.summary.gain is None


def test_a_fit_to_labels_is_the_logistic_regression_with_laplaces_evidence():
    rng = np.random.default_rng(0)
    inputs, labels = rng.normal(size=(40, 1)), np.arange(40) % 2
    inputs += labels[:, None]
    evidence, _, weights = _regress(np.zeros((40, 2)), inputs, labels, 2.0, 2.0)
    # The difference of two classes' weights has twice the variance of one.
    rows = np.c_[np.ones(40), inputs]
    theirs = LogisticRegression(C=4, fit_intercept=False, tol=1e-8).fit(rows, labels).coef_[0]
    assert weights[:, 1] - weights[:, 0] == pytest.approx(theirs, abs=0.01)
    draws = rng.normal(0, 2, size=(2, 200_000))
    likelihoods = log_expit((2 * labels[:, None] - 1) * (rows @ draws)).sum(axis=0)
    assert evidence == pytest.approx(logsumexp(likelihoods) - np.log(200_000), abs=0.1)


def test_the_interval_of_the_gain_does_not_flatter():
    """Features that are noise let a fit learn its own labels by heart."""
    new, covered = site(3000, 999, (1, 0, 0), in_scores=1), []
    for seed in range(30):
        fit = fit_site(with_labels(site(60, seed, (1, 0, 0), 1), 20), CLASSES, 1.0, Goals())
        labels = fit.summary.decision(CLASSES).labels(corrected(fit.refit, new)).numpy()
        gain = np.mean(labels == new.labels) - accuracy(new)
        covered.append(fit.summary.gain.low <= gain <= fit.summary.gain.high)
    assert np.mean(covered) >= 0.9


def test_rates_and_intervals_of_independent_images():
    labels = np.repeat([0, 1], [30, 70])
    predicted = np.repeat([0, 1, 0, 1], [24, 6, 7, 63])
    rates = class_rates(predicted, labels, np.arange(100), ["ill", "well"])["ill"]
    counts = {"sensitivity": (24, 30), "specificity": (63, 70), "ppv": (24, 31), "npv": (63, 69)}
    for name, (hits, total) in counts.items():
        assert rates[name] == pytest.approx(hits / total)
        wilson = binomtest(hits, total).proportion_ci(method="wilson")
        assert rates[f"{name}_interval"] == pytest.approx(list(wilson))


def test_more_images_of_the_same_patients_do_not_narrow_an_interval():
    hits = np.arange(20) < 15
    repeated = proportion(hits.repeat(10), np.arange(20).repeat(10))
    assert repeated == pytest.approx(proportion(hits, np.arange(20)), abs=0.01)


def test_the_drift_test_has_the_energy_coefficient_and_keeps_its_level():
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=(40, 5)), rng.normal(size=(25, 5)) + 1
    apart = 2 * cdist(old, new).mean()
    expected = (apart - pdist(old).mean() - pdist(new).mean()) / apart
    assert energy_test(old, new) == pytest.approx((expected, 0.001))
    p_values = [energy_test(*rng.normal(size=(2, 20, 5)))[1] for _ in range(200)]
    assert 0.05 < np.mean(np.array(p_values) <= 0.1) < 0.15
