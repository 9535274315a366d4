"""The baselines' maths, against independent computations and against FedAvg."""

import csv
import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CLASSES, FOLDER_RUN, call_main, final_hash, quick_run, site_round, weights_of
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn.functional import cross_entropy, one_hot, softplus

import fedcausal_app
from fedcausal_app.common.arrays import select
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.methods import registry
from fedcausal_app.methods.baselines import drift, fedsdr, generalisation, outliers
from fedcausal_app.methods.rounds import ServerRound, ServerState, Update
from fedcausal_app.methods.rules import feddg_ga, fedomg
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.models.classifier import to_arrays, to_tensors
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.stored.arrays import read_arrays

# AlexNet has dropout and the WideResNet batch norm, which a second pass must leave alone.
TINY = {"clients": 3, "image_size": 8, "local_steps": 2, "batch_size": 8, "test_p": 0.5}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def create(method, **flags):
    return registry.create(resolve({"method": method, **flags}))


@pytest.mark.parametrize(
    ("method", "off", "on", "common"),
    [
        ("fedprox", {"mu": 0}, {"mu": 1}, {}),
        ("moon", {"mu": 0, "projection": 0}, {"projection": 0}, {}),
        ("fediir", {"gamma": 0}, {"gamma": 1}, {}),
        ("feddg-ga", {"step": 0}, {}, {"weighting": "equal", "clients": 4}),
        ("fedsdr", {"gamma": 0}, {}, {"backbone": "alexnet", "data": "folder"}),
        ("fedsam", {"rho": 0}, {}, {"backbone": "wrn-40-2", "data": "folder"}),
    ],
)
def test_without_its_term_a_baseline_is_fedavg_bit_for_bit(method, off, on, common, domains):
    settings = TINY | common
    if "data" in common:
        settings |= {"data": domains, "target": "blue", "clients": 2}
    plain = final_hash(quick_run(method="fedavg", **settings))
    assert final_hash(quick_run(method=method, **settings, **{method: off})) == plain
    assert final_hash(quick_run(method=method, **settings, **{method: on})) != plain


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "fedprox", "fedprox": {"mu": 5}, "local_steps": 1},
        {"method": "scaffold", "rounds": 1},
        {"method": "moon", "moon": {"projection": 0}, "rounds": 1},
    ],
)
def test_a_correction_needs_a_past(settings):
    assert final_hash(quick_run(**settings)) == final_hash(
        quick_run(**settings | {"method": "fedavg"})
    )


class Point(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(values))


def local_steps(method, model, loss, steps, broadcast=None, private=None):
    local = site_round(method.settings, model, broadcast=broadcast)
    local.private = {} if private is None else private
    method.loss = lambda *_: loss(model.w)
    method.start(local)
    for _ in range(steps):
        method.step(local, None, None)
    return to_arrays(method.finish(local))


SGD = {"optimizer": "sgd", "momentum": 0, "lr": 0.1, "lr-schedule": "constant"}


def test_fedprox_follows_the_gradient_of_its_squared_distance():
    model, w, start = Point([1.0, -2.0]), np.array([1.0, -2.0]), np.array([1.0, -2.0])
    local_steps(create("fedprox", **SGD, fedprox={"mu": 0.7}), model, lambda w: (w**2).sum(), 3)
    for _ in range(3):
        w = w - 0.1 * (2 * w + 0.7 * (w - start))
    np.testing.assert_allclose(model.w.detach(), w, rtol=1e-6)


def test_fedsam_steps_on_the_gradient_at_the_worst_point():
    a, w = np.array([[3.0, 1.0], [1.0, 2.0]]), np.array([1.0, -2.0])
    model, matrix = Point([1.0, -2.0]), torch.tensor(a).float()
    local_steps(create("fedsam", **SGD), model, lambda w: w @ matrix @ w / 2, 1)
    worst = w + 0.1 * a @ w / np.linalg.norm(a @ w)
    np.testing.assert_allclose(model.w.detach(), w - 0.1 * a @ worst, rtol=1e-6)


def test_scaffold_reaches_the_joint_minimum_that_fedavg_misses():
    sites = {"a": (1.0, 0.0, 10), "b": (5.0, 1.0, 30)}  # curvature, minimum, images
    examples = {site: size for site, (_, _, size) in sites.items()}

    def federate(name):
        state, privates = ServerState({"w": np.float32([3])}), {site: {} for site in sites}
        for number in range(1, 60):
            updates = []
            for site, (curvature, minimum, size) in sites.items():
                model = Point(state.weights["w"].tolist())
                extras = local_steps(
                    create(name, **SGD),
                    model,
                    lambda w, c=curvature, m=minimum: c * (w - m).square().sum() / 2,
                    5,
                    to_tensors(state.broadcast),
                    privates[site],
                )
                updates.append(Update(site, to_arrays(model.state_dict()), size, extras))
            server = ServerRound(number, [], [], {}, examples, list(sites), None)
            state = create(name).aggregate(state, updates, server)
        return state.weights["w"].item()

    joint = 30 * 5 / (10 * 1 + 30 * 5)
    assert federate("scaffold") == pytest.approx(joint, abs=1e-5)
    assert abs(federate("fedavg") - joint) > 0.03


def test_scaffolds_variate_is_the_mean_over_all_sites_when_only_some_train():
    run = quick_run(method="scaffold", clients=4, fraction_train=0.5, rounds=4)
    shared = select(read_arrays(run.folder / "checkpoint/round-000004.safetensors"), "broadcast")
    sizes = {
        name: sum(site["counts"]["train"].values())
        for name, site in run.result["sites"].items()
        if site["role"] == "source"
    }
    expected = sum(
        sizes[folder.name] * read_arrays(max(folder.glob("round-*")))["variate/head.weight"]
        for folder in run.folder.glob("sites/*/*")
    )
    assert np.abs(shared["head.weight"]).max() > 1e-3
    np.testing.assert_allclose(shared["head.weight"], expected / sum(sizes.values()), atol=1e-6)


def test_moons_term_is_a_cross_entropy_and_is_flat_where_both_models_agree():
    own, received, last = torch.randn(3, 5, 4).unbind()
    cosines = torch.stack([torch.cosine_similarity(own, x) for x in (received, last)], dim=1)
    expected = cross_entropy(cosines / 0.5, torch.zeros(5, dtype=torch.int64))
    torch.testing.assert_close(drift.model_contrast(own, received, last, 0.5), expected)
    flat = drift.model_contrast(own.requires_grad_(), last, last, 0.5)
    assert flat.item() == pytest.approx(math.log(2))
    assert torch.autograd.grad(flat, own)[0].abs().max() < 1e-7


def test_fedsrs_loss_matches_torchs_distributions():
    method = create("fedsr", fedsr={"l2r": 0.3, "cmi": 0.2, "width": 5})
    model = method.build_model(build_backbone("mlp", 4), CLASSES)
    for parameter in (model.references, model.head.weight):
        nn.init.normal_(parameter)
    local, images, labels = (
        site_round(method.settings, model),
        torch.rand(6, 3, 4, 4),
        torch.arange(6) % 3,
    )
    method.start(local)

    def normal(values):
        return Normal(values[:, :5], softplus(values[:, 5:]))

    q = normal(model.encode(model.backbone(images)))
    z = q.loc + q.scale * torch.randn(6, 5, generator=local.random("latents"))
    divergence = kl_divergence(q, normal(model.references[labels])).sum(dim=1).mean()
    expected = cross_entropy(model.head(z), labels) + 0.3 * z.norm(dim=1).mean() + 0.2 * divergence
    torch.testing.assert_close(method.loss(local, images, labels), expected)

    mean = model.head(q.loc + q.scale * model.noise).softmax(dim=2).mean(dim=0)
    torch.testing.assert_close(model(images).exp(), mean)
    torch.testing.assert_close(model(images[:1]).exp(), mean[:1])


def test_fediirs_head_gradient_and_its_running_mean():
    head, z, labels = nn.Linear(4, 3), torch.randn(6, 4), torch.arange(6) % 3
    error = (head(z).softmax(dim=1) - one_hot(labels)) / 6
    found = generalisation.head_gradient(cross_entropy(head(z), labels), head)
    torch.testing.assert_close(found, torch.cat([(error.T @ z).flatten(), error.sum(dim=0)]))

    def ask(sites, question, state):
        pairs = zip("ab", [(10, 1.0), (30, 5.0)], strict=True)
        return {s: {"gradient": np.array([n * g]), "weight": np.array(n)} for s, (n, g) in pairs}

    state, server = ServerState({}), ServerRound(1, [], [], {}, {}, ["a", "b"], ask)
    for expected in (0.05 * 4, 0.95 * 0.05 * 4 + 0.05 * 4):
        state = create("fediir").prepare(state, server)
        assert state.broadcast["gradient"] == pytest.approx([expected])


def test_generalization_adjustment():
    even, gaps = np.full(3, 1 / 3), np.array([0.1, 0.2, 0.6])
    for shift in (0, 7):
        found = feddg_ga.adjust(even, gaps + shift, 0.05)
        np.testing.assert_allclose(found, [0.3, 0.3167, 0.3833], atol=1e-4)
    assert feddg_ga.adjust(even, np.full(3, 0.1), 0.05) is even
    assert feddg_ga.adjust(even, gaps, 9).tolist() == [0, 0, 1]


def test_fedsdrs_terms():
    logits = torch.randn(4, 6, 3)
    heads = [Categorical(logits=one) for one in logits]
    pairs = [kl_divergence(p, q).mean() for p in heads for q in heads if p is not q]
    torch.testing.assert_close(fedsdr.environments_disagreement(logits), torch.stack(pairs).mean())
    assert fedsdr.environments_disagreement(logits[:1]) == 0

    labels, shortcuts = torch.arange(12) % 3, torch.randn(12, 5)
    assert fedsdr.dependence(torch.randn(3, 4)[labels], shortcuts, labels, 4) < 1e-6
    assert fedsdr.dependence(shortcuts, shortcuts, labels, 4) > 0.1


def test_logit_norm_ignores_the_logits_length():
    logits, labels = torch.randn(6, 3, dtype=torch.float64, requires_grad=True), torch.arange(6) % 3
    loss = outliers.logit_norm_loss(logits, labels, 0.04)
    assert outliers.logit_norm_loss(9 * logits, labels, 0.04).item() == pytest.approx(loss.item())
    (gradient,) = torch.autograd.grad(loss, logits)
    assert (gradient * logits).sum(dim=1).abs().max() < 1e-5 * gradient.abs().max()


def test_the_stein_kernel_matches_autograd():
    first, second = torch.randn(2, 4, 3, dtype=torch.float64).unbind()
    score = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()
    bandwidth = torch.cdist(first, second).square().median() / math.log(5)

    def kernel(x, y):
        return (-(x - y).square().sum() / bandwidth).exp()

    def stein(x, y):
        dx, dy = torch.func.grad(kernel, 0), torch.func.grad(kernel, 1)
        trace = torch.func.jacrev(dx, 1)(x, y).trace()
        return (
            kernel(x, y) * score(x) @ score(y) + score(x) @ dy(x, y) + score(y) @ dx(x, y) + trace
        )

    expected = torch.stack([torch.stack([stein(x, y) for y in second]) for x in first])
    torch.testing.assert_close(outliers.stein_kernel(first, second, score), expected)


def test_the_stein_discrepancy_notices_a_shift():
    first, second = torch.randn(2, 400, 2).unbind()
    assert abs(outliers.stein_kernel(first, second, torch.neg).mean()) < 0.03
    assert outliers.stein_kernel(first + 2, second + 2, torch.neg).mean() > 0.5


def test_foogds_mmd_and_views():
    first, second = torch.randn(2, 5, 3).unbind()
    unit = torch.pdist(torch.cat([first, second])).square().mean()

    def mean_kernel(a, b):
        scaled = torch.cdist(a, b).square() / unit
        return ((-scaled).exp() + (-2 * scaled).exp()).mean()

    expected = (
        mean_kernel(first, first) + mean_kernel(second, second) - 2 * mean_kernel(first, second)
    )
    torch.testing.assert_close(outliers.squared_mmd(first, second), expected)

    images = 0.4 + 0.2 * torch.rand(4, 3, 7, 7)
    mixed = outliers.mix_amplitudes(images, torch.Generator().manual_seed(0))
    before, after = torch.fft.fft2(images), torch.fft.fft2(mixed)
    torch.testing.assert_close(after.sgn(), before.sgn(), atol=1e-3, rtol=0)
    assert not torch.allclose(mixed, images, atol=1e-3)


def test_without_the_stein_term_foogds_classifier_ignores_its_score_network():
    def head(**options):
        return weights_of(quick_run(method="foogd", foogd=options))["head.weight"]

    assert np.array_equal(head(stein=0, hidden=8), head(stein=0, hidden=16, mmd=0))
    assert not np.array_equal(head(hidden=8), head(hidden=16, mmd=0))


def test_predict_gives_foogds_outlier_score(domains, capsys, monkeypatch):
    run = fedcausal_app.run(**FOLDER_RUN | {"method": "foogd"}, data=domains)
    image, model = domains / "blue/one/00.png", fedcausal_app.load(run)
    Path("broken.png").write_text("no image")
    _, output, _ = call_main(capsys, monkeypatch, "predict", run.folder, image, "broken.png")
    scores = {Path(r["path"]).name: r["outlier_score"] for r in csv.DictReader(io.StringIO(output))}
    pixels = to_pixels(model.reader.open(image), model.preprocessing)
    features = model.network.backbone(torch.tensor(pixels[None]) / 255)
    assert float(scores["00.png"]) == pytest.approx(
        model.network.score(features).norm().item(), 1e-4
    )
    assert scores["broken.png"] == ""


@given(st.integers(0, 999), st.integers(1, 6), st.floats(0.05, 0.9))
def test_fedomg_moves_by_kappa_and_serves_the_worst_site_no_worse(seed, sites, kappa):
    updates = np.random.default_rng(seed).normal(0.3, 1, (sites, 9))
    mean, step = updates.mean(axis=0), fedomg.matching_mixture(updates @ updates.T, kappa) @ updates
    assert np.linalg.norm(step - mean) == pytest.approx(kappa * np.linalg.norm(mean))
    assert (updates @ step).min() >= (updates @ mean).min() - 1e-6
    others = np.random.default_rng(0).normal(size=(200, 9))
    others = mean + kappa * np.linalg.norm(mean) * others / np.linalg.norm(others, axis=1)[:, None]
    assert (updates @ step).min() >= (others @ updates.T).min(axis=1).max() - 1e-5


def test_fedomg_averages_statistics_and_survives_updates_that_cancel():
    rule = create("fedomg").server_rule
    before = {"w": np.zeros(2, np.float32), "a.running_var": np.ones(1), "n": np.array(0)}
    trained = [
        {"w": np.float32([sign, 0]), "a.running_var": np.array([0.1]), "n": np.array(4)}
        for sign in (1, -1)
    ]
    for weights, w in (([1, 1], 0), ([3, 1], 0.5)):
        found = rule.combine(before, trained, weights)
        assert abs(found["w"][0] - w) <= 0.5 * w + 1e-6
        assert (found["a.running_var"], found["n"], found["n"].dtype) == (0.1, 4, np.int64)


def test_fedomg_without_kappa_is_fedavg_to_rounding():
    plain, matched = (
        weights_of(quick_run(method=name, fedomg={"kappa": 0}, rounds=1))
        for name in ("fedavg", "fedomg")
    )
    for name, array in plain.items():
        np.testing.assert_allclose(matched[name], array, atol=1e-7)


@pytest.mark.parametrize("method", ["feduni", "fedcausal", "scaffold"])
@pytest.mark.parametrize("rule", ["fedomg", "feddg-ga"])
def test_a_method_runs_under_a_server_rule_and_its_config_repeats_it(method, rule):
    combined = quick_run(method=f"{method}+{rule}", rounds=3, **TINY)
    assert final_hash(combined) != final_hash(quick_run(method=method, rounds=3, **TINY))
    again = fedcausal_app.run(config=combined.folder / "config.yaml", progress=False)
    assert final_hash(combined) == final_hash(again)
    assert fedcausal_app.load(combined).classes == ["0-4", "5-9"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "fedomg+feddg-ga"}, "is a server rule itself"),
        ({"method": "fed3r+fedomg"}, "has no updates to join"),
        ({"method": "feduni+fedomq"}, "Did you mean 'fedomg'"),
        ({"method": "feddg-ga", "fraction_train": 0.5}, "Unset 'fraction-train'"),
        ({"method": "foogd", "frozen": True}, "Unset 'frozen'"),
        ({"method": "fedsdr", "frozen": True}, "Unset 'frozen'"),
    ],
)
def test_what_makes_no_sense_is_refused(settings, message):
    with pytest.raises(fedcausal_app.InputError, match=message):
        quick_run(**settings)


def test_fedsam_does_not_collapse_to_one_answer(domains):
    settings = {"method": "fedsam", "backbone": "cnn", "image_size": 32, "rounds": 8, "lr": None}
    result = fedcausal_app.run(**FOLDER_RUN | settings, data=domains).result
    assert result["validation"]["accuracy"] > 0.8
