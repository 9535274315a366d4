import shutil
from pathlib import Path

import numpy as np
import pytest
from messages import (
    TRAIN,
    arrays_in,
    fields_in,
    request_in,
)
from PIL import Image
from scipy.optimize import brentq
from scipy.stats import kstest, norm
from support import FOLDER_RUN, QUICK, TappedGrid, final_hash, quick_run, run_on_grid, weights_of

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.clients.handlers import respond
from fedcausal_app.clients.simulated import runtime_for
from fedcausal_app.experiment import checkpoint
from fedcausal_app.privacy import noise

RUN = QUICK | {"clients": 4, "method": "fedavg", "test_p": 0}


def epsilon_by_hand(multipliers, delta):
    """Balle and Wang's exact curve of the Gaussian mechanism."""
    mu = np.sqrt(np.sum(np.array(multipliers) ** -2.0))

    def excess(epsilon):
        tail = np.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
        return norm.cdf(mu / 2 - epsilon / mu) - tail - delta

    return brentq(excess, 0, 1e3)


@pytest.fixture
def per_image(domains, clip):
    backbone = f"open_clip:local-dir:{clip}"
    return QUICK | {"data": domains, "target": "blue", "backbone": backbone}


@pytest.mark.parametrize(("unit", "releases"), [("site", 3), ("image", 5)])
def test_epsilon_agrees_with_an_independent_computation(unit, releases, per_image):
    settings = RUN if unit == "site" else per_image
    privacy = fedcausal_app.run(**settings | {"rounds": 3}, dp={"epsilon": 20}).result["privacy"]
    assert (privacy["unit"], privacy["delta"]) == (unit, 1e-6)
    assert len(privacy["noise_multipliers"]) == releases
    assert 20 - 1e-6 < privacy["epsilon"] <= 20 < privacy["epsilon_at_server"]
    assert epsilon_by_hand(privacy["noise_multipliers"], 1e-6) == pytest.approx(20)


@pytest.mark.parametrize(("is_secure", "lost"), [(False, 0), (False, 2), (True, 1)])
def test_the_noise_has_the_variance_that_it_claims(is_secure, lost):
    def alter(replies):
        is_update = replies[0].metadata.message_type == TRAIN
        return replies[lost:] if is_update and len(replies) == 4 else replies

    grid, settings = TappedGrid(alter=alter), RUN | {"rounds": 1, "lr": 1e-12}
    run, _ = run_on_grid(
        grid, **settings, dp={"epsilon": 20, "clip": 0.5}, secure_aggregation=is_secure
    )
    name = "backbone.network.1.weight"
    change = (weights_of(run)[name] - weights_of(quick_run(**settings))[name]).ravel()
    (multiplier,) = run.result["privacy"]["noise_multipliers"]
    standard = change * (4 - lost) / (0.5 * multiplier)
    assert standard.std() == pytest.approx(1, abs=0.02)  # six standard errors
    assert kstest(standard, "norm").statistic < 0.02


def test_the_noise_does_not_come_from_the_seed():
    assert len({final_hash(quick_run(**RUN, dp={"epsilon": 20})) for _ in range(2)}) == 2


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(noise, "gaussian", np.zeros)


def sent_by(grid, site):
    replies = (m for m in grid.traffic if m.metadata.dst_node_id == 1)
    return [m.content for m in replies if m.metadata.group_id == site]


@pytest.mark.parametrize("method", ["feduni", "scaffold", "caufed-clip"])
def test_a_site_sends_a_bounded_change_and_nothing_else(method, noiseless, domains):
    grid, settings = TappedGrid(), {"backbone": "torchvision:resnet18", "pretrained": False}
    settings = (
        FOLDER_RUN | settings | {"method": method, "rounds": 1, "local_steps": 2, "frozen": False}
    )
    run, _ = run_on_grid(grid, **settings, data=domains, dp={"epsilon": 40, "clip": 0.25})
    asked = next(m for m in grid.traffic if m.metadata.message_type == TRAIN)
    before, reply = arrays_in(asked.content), sent_by(grid, "grey")[-1]
    changes = {name: array - before.get(name, 0) for name, array in arrays_in(reply).items()}
    assert np.sqrt(sum((one**2).sum() for one in changes.values())) == pytest.approx(0.25, rel=1e-3)
    assert any("running_mean" in name for name in before)
    assert not any("running" in name or "tracked" in name for name in changes)
    assert not any(one.any() for name, one in weights_of(run).items() if "running_mean" in name)
    assert (fields_in(reply)["losses"], fields_in(reply)["validation"]) == ({}, None)
    assert (run.result["validation"], run.result["selected_round"]) == (None, 1)
    assert run.result["sites"]["grey"]["counts"] == {"train": {"one": 0, "two": 0, "zero": 0}}


@pytest.mark.parametrize("method", ["fedcausal", "fed3r", "fedavg"])
def test_one_more_image_moves_each_release_by_at_most_one(method, noiseless, per_image, domains):
    more = Path(shutil.copytree(domains, "more")).absolute()
    pixels = np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(more / "grey" / "one" / "000.png")
    grid = TappedGrid()
    run_on_grid(grid, **per_image, method=method, frozen=True, dp={"epsilon": 8})
    distances = []
    for asked in (
        m for m in grid.traffic if m.metadata.group_id == "grey" and m.metadata.dst_node_id > 1
    ):
        request, answers = request_in(asked), []
        for data in (domains, more):  # the same question, of the two neighbouring datasets
            runtime = runtime_for(request.plan.replace(str(domains), str(data)))
            fingerprint = runtime.describe("grey").fingerprint
            answers.append(respond(runtime, request.replace(fingerprint=fingerprint)))
        first, second = (answer.arrays() for answer in answers)
        distances.append(np.sqrt(sum(((first[n] - second[n]) ** 2).sum() for n in first)))
    assert len(distances) >= 2
    assert 0.5 < max(distances) <= 1 + 1e-5


@pytest.mark.parametrize("method", ["fedcausal", "fed3r", "fedavg"])
def test_with_little_noise_each_images_protection_still_learns(method, per_image, domains):
    run = fedcausal_app.run(**per_image, method=method, frozen=True, dp={"epsilon": 5000})
    found = fedcausal_app.load(run).predict(domains / "grey")
    assert np.mean([one.label == one.path.parent.name for one in found]) > 0.75


def stopped_in(number, monkeypatch, rounds=3):
    save = checkpoint.save_checkpoint

    def failing(folder, run_id, history):
        if history.rounds_done == number:
            raise KeyboardInterrupt
        save(folder, run_id, history)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_checkpoint", failing)
        with pytest.raises(KeyboardInterrupt):
            quick_run(**RUN | {"rounds": rounds}, dp={"epsilon": 20}, out="out")


def test_a_repeated_round_is_counted_again_and_a_spent_run_cannot_grow(monkeypatch):
    stopped_in(2, monkeypatch)
    privacy = fedcausal_app.resume("out", progress=False).result["privacy"]
    first, lost, again, last = privacy["noise_multipliers"]
    assert [lost, again, last] == pytest.approx([first, first * 2**0.5, first * 2**0.5])
    assert epsilon_by_hand(privacy["noise_multipliers"], 1e-6) == pytest.approx(20)
    with pytest.raises(InputError, match="spent its privacy budget"):
        fedcausal_app.resume("out", rounds=4)
    with pytest.raises(InputError, match=r"'dp\.epsilon' was 20"):
        fedcausal_app.resume("out", dp={"epsilon": 9})


def test_a_lost_last_round_ends_the_run_one_round_early(monkeypatch):
    stopped_in(3, monkeypatch)
    result = fedcausal_app.resume("out", progress=False).result
    assert (result["selected_round"], len(result["privacy"]["noise_multipliers"])) == (2, 3)


def test_a_budget_that_went_on_nothing_is_a_clear_error(monkeypatch):
    stopped_in(1, monkeypatch, rounds=1)
    with pytest.raises(InputError, match="went on answers that were lost"):
        fedcausal_app.resume("out", progress=False)


def test_deleting_the_ledger_resets_nothing(monkeypatch):
    stopped_in(2, monkeypatch)
    Path("out/checkpoint/privacy.json").unlink()
    with pytest.raises(InputError, match=r"privacy\.json"):
        fedcausal_app.resume("out", progress=False)


def test_given_class_names_are_all_that_a_site_reports(per_image):
    result = fedcausal_app.run(**per_image, dp={"epsilon": 8}, classes="one,two,six,zero").result
    assert result["classes"] == ["one", "six", "two", "zero"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dp": {"clip": 2}}, "Set 'dp.epsilon'"),
        ({"dp": {"epsilon": 0}}, "greater than 0"),
        ({"dp": {"epsilom": 1}}, "Did you mean 'dp.epsilon'"),
        ({"dp": {"epsilon": 1, "unit": "image"}}, "linear head on a frozen encoder"),
        ({"dp": {"epsilon": 1}, "method": "fediir"}, "noise would destroy"),
        ({"dp": {"epsilon": 1}, "clip_norm": 1}, "would shrink the noise"),
        ({"dp": {"epsilon": 1}, "server_rule": "median"}, "each site's own update"),
    ],
)
def test_what_it_cannot_protect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        quick_run(**settings)


def test_no_source_image_is_tested_outside_the_budget(per_image):
    with pytest.raises(InputError, match="outside the privacy budget"):
        fedcausal_app.run(**per_image, dp={"epsilon": 1}, test_share=0.1)


def test_a_comparison_sweeps_the_budget():
    settings = {key: value for key, value in RUN.items() if key != "method"}
    compared = fedcausal_app.compare(**settings, methods="fedavg", sweep={"dp.epsilon": [20, 40]})
    assert (compared.failed, len(list(compared.folder.glob("runs/*")))) == (0, 2)


@pytest.mark.parametrize(
    ("unit", "epsilon", "message"),
    [("site", 8, "takes 7 sites .* has 4"), ("image", 0.5, "takes 81 images of each .* has 40")],
)
def test_a_run_that_would_only_guess_is_refused_before_it_spends(unit, epsilon, message, per_image):
    grid, settings = TappedGrid(), RUN if unit == "site" else per_image
    with pytest.raises(InputError, match=f"would only guess. The noise {message}"):
        run_on_grid(grid, **settings, dp={"epsilon": epsilon}, out="out")
    assert {m.metadata.message_type for m in grid.traffic} == {"query.roll_call"}
    assert not Path("out/checkpoint").exists()
