import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from support import CLASSES, FOLDER_RUN, final_hash, quick_run, rounds_of, weights_of
from torch.distributions import Categorical, kl_divergence

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.arrays import select
from fedcausal_app.datasets import open_data
from fedcausal_app.methods.fedcausal import disagreement
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.stored.arrays import read_arrays

ON_DIGITS = {"method": "fedcausal", "clients": 3, "rounds": 20, "local_steps": 5}
# The tiny CLIP has so few features that the default penalty underfits.
CLOSE_FIT = {"method": "fedcausal", "rounds": 0, "fedcausal.penalty": 0.01}


@torch.no_grad()
def training_features(run, view, encoder=None):
    """Each source's standardised features and labels, by a path of the test's own."""
    settings = resolve({"config": run.folder / "config.yaml"})
    encoder = encoder or build_backbone(settings.backbone, pretrained=True).eval()
    data = open_data(settings)
    if settings.depths:
        encoder.read_depths()
    found = {}
    for site in data.sources:
        split = data.load(site, encoder.preprocessing).splits["train"]
        x = encoder.view(torch.from_numpy(split.inputs(slice(None))) / 255, view, 0.5).numpy()
        found[site] = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True)), split.labels
    return found


class MeanRidge:
    """A ridge regression on each depth's 32 features, and their mean."""

    def __init__(self, x, y, weights, penalty):
        fits = []
        for depth in np.hsplit(x.astype(float), x.shape[1] // 32):
            variance = np.cov(depth.T, aweights=weights, bias=True).diagonal().mean()
            fits.append(Ridge(penalty * variance * weights.sum()).fit(depth, np.eye(3)[y], weights))
        self.coef_ = np.hstack([fit.coef_ for fit in fits]) / len(fits)
        self.intercept_ = np.mean([fit.intercept_ for fit in fits], axis=0)

    def predict(self, x):
        return x @ self.coef_.T + self.intercept_


def ridge_by_cells(sites, penalty):
    x, y = (np.concatenate(column) for column in zip(*sites, strict=True))
    weights = np.array([1 / (sum(own == label) + 3) for _, own in sites for label in own])
    return MeanRidge(x, y, weights / np.bincount(y, weights)[y], penalty)


def pooled_ridge(parts, shares, penalty, counts):
    x, y = (np.concatenate(column) for column in zip(*parts, strict=True))
    weights = np.repeat(shares, [len(labels) for _, labels in parts]) / counts[y]
    return MeanRidge(x, y, weights, penalty)


@pytest.fixture
def uneven(domains, tmp_path):
    for path in domains.glob("*/*/*"):
        if path.parent.name != "two" or path.stem < "08":
            (tmp_path / "uneven" / path.parent.relative_to(domains)).mkdir(
                parents=True, exist_ok=True
            )
            (tmp_path / "uneven" / path.relative_to(domains)).symlink_to(path)
    return tmp_path / "uneven"


def test_round_0_is_the_pooled_class_balanced_ridge_on_images_and_views(on_clip, uneven):
    options = {"weight": 0.25, "penalty": 0.3, "text": False}
    plain = {"interventions": "recolour", "balance": "none"}
    run = on_clip(method="fedcausal", data=uneven, clients=5, rounds=0, fedcausal=options, **plain)
    views = [list(training_features(run, view).values()) for view in (0, 1, 2)]
    counts = np.bincount(np.concatenate([labels for _, labels in views[0]]))
    shares = np.repeat([0.75, 0.125, 0.125], 5)
    ridge = pooled_ridge([part for view in views for part in view], shares, 0.3, counts)

    weights, scale = weights_of(run), 6
    assert weights["head.weight"] / scale == pytest.approx(ridge.coef_, abs=1e-4)
    assert weights["head.bias"] / scale == pytest.approx(ridge.intercept_, abs=1e-4)
    network, x = fedcausal_app.load(run, "cpu").network, views[0][0][0]
    logits = network.classify(torch.from_numpy(x)).detach().numpy()
    assert logits / scale == pytest.approx(ridge.predict(x), abs=1e-3)


def test_with_cells_each_class_of_each_site_counts_about_the_same(on_clip, uneven):
    options = {"weight": 0, "penalty": 0.3, "text": False}
    run = on_clip(method="fedcausal", data=uneven, clients=5, rounds=0, fedcausal=options)
    ridge = ridge_by_cells(training_features(run, 0).values(), 0.3)
    head = weights_of(run)["head.weight"] / 6
    assert head == pytest.approx(ridge.coef_, abs=1e-4)


@pytest.mark.parametrize("secure", [False, True])
def test_after_tuning_the_head_is_the_mean_of_the_trained_one_and_a_new_ridge(on_clip, secure):
    tuned = {"tune": "lora", "interventions": "gamma", "lr": 3e-3, "secure_aggregation": secure}
    run = on_clip(method="fedcausal", **tuned)
    assert run.result["selected_round"] == 2
    encoder = fedcausal_app.load(run, "cpu").network.backbone
    ridge = ridge_by_cells(training_features(run, 0, encoder).values(), 3)
    before = ridge_by_cells(training_features(run, 0).values(), 3)
    assert before.coef_ != pytest.approx(ridge.coef_, abs=1e-3)

    stored = read_arrays(run.folder / "checkpoint/round-000002.safetensors")
    trained = select(stored, "memory/average")
    assert trained["head.weight"][:, :32].all()
    assert not trained["head.weight"][:, 32:].any()
    for name, solved in (("head.weight", ridge.coef_), ("head.bias", ridge.intercept_)):
        assert weights_of(run)[name] == pytest.approx((trained[name] + 6 * solved) / 2, abs=1e-3)


@pytest.mark.parametrize("batch_norm", ["fixed", "batch"])
def test_a_whole_pretrained_backbone_has_the_same_recipe(on_clip, batch_norm):
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), "resnet", safe_serialization=True
    )
    whole = {"backbone": "timm:local-dir:resnet", "image_size": 32, "frozen": False, "lr": 1e-4}
    run = on_clip(method="fedcausal", batch_norm=batch_norm, **whole)
    assert any(reason.startswith("interventions=") for reason in run.result["decisions"])
    stored = read_arrays(run.folder / "checkpoint/round-000002.safetensors")
    scored, trained, latest = (
        select(stored, name) for name in ("weights", "memory/average", "memory/latest")
    )
    first = next(name for name in scored if "conv" in name)
    assert np.array_equal(scored[first], trained[first])
    assert not np.array_equal(scored[first], latest[first])
    assert not np.allclose(scored["head.weight"], trained["head.weight"])
    assert all(scored[name].dtype == latest[name].dtype for name in scored)


def test_if_tuning_fails_the_model_is_the_frozen_closed_form_at_all_depths(on_clip):
    common = {"method": "fedcausal", "interventions": "none"}
    wrecked = weights_of(on_clip(**common, tune="lora", lr=10, rounds=1))
    for name, array in weights_of(on_clip(**common, tune="head", rounds=0)).items():
        assert wrecked[name] == pytest.approx(array, abs=1e-4)


def test_another_method_starts_from_its_model_with_the_same_depths(on_clip):
    ours = on_clip(method="fedcausal", rounds=0)
    probe = on_clip(method="fedavg", frozen=True, start_from=ours.folder, rounds=0)
    assert probe.result["tests"]["blue"] == pytest.approx(ours.result["tests"]["blue"], abs=1e-4)
    with pytest.raises(InputError, match="depths=True"):
        on_clip(method="fedavg", frozen=True, start_from=ours.folder, depths=False)
    for refused in ({"method": "fedclip"}, {"method": "fedavg", "frozen": False}):
        with pytest.raises(InputError, match="'depths' needs a frozen or tuned encoder"):
            on_clip(**refused, depths=True)


def wilson_ends(share, count, z=1.96):
    """The two proportions from which `share` is z standard errors away."""
    return np.roots([1 + z**2 / count, -2 * share - z**2 / count, share**2])


def test_the_forecast_is_the_score_on_whole_domains_that_the_fit_left_out(on_clip, domains):
    wanted = {domain: {name: name for name in CLASSES} for domain in ("blue", "grey")}
    wanted["yellow"] = {"one": "two", "two": "one", "zero": "zero"}
    data = link_classes("contrary", domains, wanted)
    own = {"fedcausal": {"weight": 0, "text": False}, "balance": "none"}
    run = on_clip(method="fedcausal", data=data, clients=4, rounds=0, **own)
    sites = training_features(run, 0)
    counts = np.bincount(np.concatenate([labels for _, labels in sites.values()]))

    def left_out_accuracy(site):
        rest = [part for name, part in sites.items() if name[:4] != site[:4]]
        ridge = pooled_ridge(rest, [1] * len(rest), 3, counts)
        return np.mean(ridge.predict(sites[site][0]).argmax(axis=1) == sites[site][1])

    expected = np.mean([left_out_accuracy(site) for site in sites])
    forecast, validation = run.result["forecast"], run.result["validation"]
    assert (forecast["score"], forecast["by"]) == (pytest.approx(expected, abs=1e-5), "balanced")
    scores = expected, validation["balanced_accuracy"]
    ends = [end for score in scores for end in wilson_ends(score, validation["count"])]
    assert (forecast["low"], forecast["high"]) == pytest.approx((min(ends), max(ends)), abs=1e-3)
    assert expected < 0.5  # the two domains disagree, which no site's own validation would show


def test_the_start_is_kept_unless_training_beats_it(on_clip):
    wrecked = on_clip(method="fedcausal", optimizer="sgd", lr=1e-3, weight_decay=3e3)
    start = on_clip(method="fedcausal", rounds=0)
    assert [record["round"] for record in rounds_of(wrecked)] == [0, 1, 2]
    assert wrecked.result["selected_round"] == 0
    assert wrecked.result["selected_weights_sha256"] == final_hash(start)


def link_classes(root, domains, wanted):
    for domain, classes in wanted.items():
        Path(root, domain).mkdir(parents=True)
        for name, source in classes.items():
            Path(root, domain, name).symlink_to(domains / domain / source)
    return root


def test_where_domains_share_no_class_it_learns_and_gives_no_forecast(on_clip, domains):
    wanted = {"grey": {"one": "one", "two": "two"}, "yellow": {"zero": "zero"}}
    data = link_classes("apart", domains, wanted)
    result = on_clip(method="fedcausal", data=data, target=None, rounds=0, classes=CLASSES).result
    assert result["validation"]["balanced_accuracy"] > 0.7  # of 12 images
    assert result["forecast"] is None


def test_zero_shot_has_a_quarter_of_the_logits_and_misnamed_classes_are_still_learnt(
    on_clip, domains
):
    shifted = dict(zip(CLASSES, [*CLASSES[1:], CLASSES[0]], strict=True))
    data = link_classes("misnamed", domains, dict.fromkeys(("grey", "yellow"), shifted))
    common = {"data": data, "target": None, "interventions": "none"}
    runs = [on_clip(**CLOSE_FIT | {"fedcausal.text": text}, **common) for text in (True, False)]
    runs.append(on_clip(method="zero-shot", **common))
    mixed, ridge, text = (
        fedcausal_app.load(run).predict(domains / "blue/one/00.png")[0].log_probabilities
        for run in runs
    )
    assert np.diff(mixed) == pytest.approx(np.diff(0.75 * ridge + 0.25 * text), abs=1e-3)
    assert runs[0].result["validation"]["accuracy"] > 0.8


def test_a_class_whose_only_image_validates_stops_the_run(on_clip, domains):
    for name in CLASSES:
        Path("tiny/grey", name).mkdir(parents=True)
        Path("tiny/grey", name, "0.png").symlink_to(domains / "grey" / name / "00.png")
    with pytest.raises(InputError, match="classes with no training image: 'two'"):
        on_clip(method="fedcausal", data="tiny", target=None)


@pytest.mark.parametrize("frozen", [False, True])
def test_where_colour_is_the_label_it_is_not_trained_away(domains, frozen):
    rng = np.random.default_rng(0)
    for index, path in enumerate(sorted(domains.glob("grey/*/*")) * 3):
        name, tint = [("warm", [1, 0.7, 0.6]), ("cold", [0.6, 0.7, 1])][rng.integers(2)]
        folder = Path("stains", ["a", "b", "blue"][index // 60], name)
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.asarray(Image.open(path)) * np.array(tint) * rng.uniform(0.6, 1)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    settings = FOLDER_RUN | {"method": "fedcausal", "data": "stains", "frozen": frozen}
    result = fedcausal_app.run(**settings).result
    assert result["choices"]["weight"] == 0
    assert result["tests"]["blue"]["accuracy"] > 0.95
    blind = fedcausal_app.run(**settings, predict_views=4).result
    assert blind["choices"]["weight"] >= 0.5
    assert blind["tests"]["blue"]["accuracy"] < 0.75


def test_predict_views_removes_a_shortcut_that_holds_at_every_site():
    plain = quick_run(**ON_DIGITS, fedcausal={"weight": 0}).result
    blind = quick_run(**ON_DIGITS, predict_views=8).result
    assert plain["tests"]["p=0.9"]["accuracy"] > 0.85
    assert plain["tests"]["p=0.0"]["accuracy"] < 0.75
    assert min(blind["tests"][p]["accuracy"] for p in ("p=0.0", "p=0.9")) > 0.85
    assert blind["validation"]["minority_accuracy"] > 0.8
    with pytest.raises(InputError, match="needs counterfactuals"):
        quick_run(method="fedcausal", predict_views=2, fedcausal={"weight": 0})


@pytest.mark.parametrize(
    "backbone", [{}, {"backbone": "mlp", "image_size": 8}], ids=["clip", "mlp"]
)
def test_a_saved_model_predicts_from_the_same_views_in_any_batch(on_clip, domains, backbone):
    run = on_clip(method="fedcausal", predict_views=3, **backbone)
    model, paths = fedcausal_app.load(run), sorted(domains.glob("blue/*/*"))
    loss = model.evaluate(domains / "blue")["loss"]
    assert loss == pytest.approx(run.result["tests"]["blue"]["loss"], rel=1e-3)
    alone, among = model.predict(paths[7])[0], model.predict(paths)[7]
    assert alone.log_probabilities == pytest.approx(among.log_probabilities, abs=1e-4)
    assert json.loads((run.folder / "model/model.json").read_text())["views"]["predict"] == 3


def test_training_does_not_destroy_a_start_that_rests_on_faint_differences():
    rng = np.random.default_rng(0)
    for label, pattern in enumerate(rng.normal(128, 12, (100, 16, 16, 3))):
        for site in "ab":
            Path("faint", site, str(label)).mkdir(parents=True)
            for index in range(5):
                pixels = rng.normal(pattern, 5).astype(np.uint8)
                Image.fromarray(pixels).save(f"faint/{site}/{label}/{index}.png")
    settings = FOLDER_RUN | {"method": "fedcausal", "data": "faint", "target": None}
    settings |= {"image_size": 16, "lr": 1e-2}

    def accuracies(run):
        return [record["validation"]["accuracy"] for record in rounds_of(run)]

    start, *trained = accuracies(fedcausal_app.run(**settings, fedcausal={"trial_round": False}))
    assert max(trained) < 0.3 < 0.95 < start
    guarded = fedcausal_app.run(**settings)
    assert min(accuracies(guarded)) > 0.9
    assert guarded.result["choices"]["lr"] < 1e-2


def test_a_trial_round_that_goes_well_leaves_no_trace():
    runs = [quick_run(method="fedcausal", fedcausal={"trial_round": on}) for on in (False, True)]
    assert final_hash(runs[0]) == final_hash(runs[1])


def test_disagreement_is_the_symmetric_kl_divergence():
    logits = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    p, q = (Categorical(logits=one) for one in logits)
    expected = (kl_divergence(p, q) + kl_divergence(q, p)).mean() / 2
    assert disagreement(*logits).item() == pytest.approx(expected.item(), rel=1e-5)


def test_each_switch_changes_the_training():
    everything = {"weight": 0.5, "compressor": True, "causal": True, "train-generator": True}
    switches = [
        {name: False} for name in ("closed-form", "compressor", "causal", "train-generator")
    ]
    switches += [{}, {"consistency": 0}, {"elbo": 0}, {"weight": 0}, {"views": 1}, {"texture": 1}]
    small = {"method": "fedcausal", "clients": 2, "batch_size": 8, "test_p": 0}
    runs = [quick_run(**small, fedcausal=everything | one) for one in switches]
    assert len({final_hash(run) for run in runs}) == len(switches)
    assert {key.split(".")[0] for key in weights_of(runs[4])} == {
        "backbone",
        "compressor",
        "causal",
        "head",
    }
