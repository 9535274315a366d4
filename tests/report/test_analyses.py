"""The sites' sums give what scikit-learn or NumPy gives on the pooled images."""

import json

import numpy as np
import pytest
import torch
from messages import (
    ANALYSE,
    TEST,
    rewrite,
)
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.feature_selection import f_classif
from sklearn.linear_model import Ridge
from sklearn.metrics import confusion_matrix, roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity
from support import FOLDER_RUN, TappedGrid, run_on_grid

import fedcausal_app
from fedcausal_app.datasets import open_data
from fedcausal_app.diagnostics.examination import counterfactuals
from fedcausal_app.diagnostics.images import grad_cam
from fedcausal_app.diagnostics.predictions import ODDS_EDGES
from fedcausal_app.evaluation.intervals import wilson_interval
from fedcausal_app.models.classifier import to_inputs
from fedcausal_app.planning.resolve import resolve

CPU = torch.device("cpu")
RUN = FOLDER_RUN | {"method": "fedcausal", "target": None, "rounds": 1, "clients": 3, "test_p": 0}
RUN |= {"fedcausal": {"compressor": True, "causal": True, "closed_form": False, "weight": 0}}


class Pooled:
    """Every source's validation images in one place, under the run's model."""

    def __init__(self, run):
        self.model = fedcausal_app.load(run, "cpu")
        self.analysis = json.loads((run.folder / "analysis.json").read_text())
        data = open_data(resolve({"config": run.folder / "config.yaml"}))
        splits = [data.load(s, self.model.preprocessing).splits["validation"] for s in data.sources]
        self.pixels = np.concatenate([split.inputs(slice(None)) for split in splits])
        self.labels = np.concatenate([split.labels for split in splits])
        self.sites = np.concatenate([[index] * len(split) for index, split in enumerate(splits)])
        self.is_fitted = np.concatenate([np.arange(len(split)) % 2 == 0 for split in splits])
        with torch.no_grad():
            features = self.model.network.backbone(to_inputs(self.pixels, CPU))
            self.logits = self.model.network.classify(features).double().numpy()
            parts = {"features": features, **self.model.network.parts(features)}
        self.parts = {name: values.double().numpy() for name, values in parts.items()}


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    return Pooled(fedcausal_app.run(**RUN, out=tmp_path_factory.mktemp("analysed") / "run"))


def test_confusion_and_roc(pooled):
    found = pooled.analysis["validation"]
    assert found["confusion"] == confusion_matrix(pooled.labels, pooled.logits.argmax(1)).tolist()
    area = np.trapezoid(found["roc"][1]["true"], found["roc"][1]["false"])
    odds = pooled.logits @ [-1, 1]
    assert area == pytest.approx(
        roc_auc_score(pooled.labels, np.digitize(odds, ODDS_EDGES)), abs=1e-4
    )
    assert area == pytest.approx(roc_auc_score(pooled.labels, odds), abs=0.02)


def test_the_temperature_and_the_reliability(pooled):
    doubt, rows = 2 / (len(pooled.labels) + 2), np.arange(len(pooled.labels))

    def loss(power):
        logs = log_softmax(pooled.logits / 2**power, axis=1)
        return -((1 - doubt) * logs[rows, pooled.labels] + doubt * logs.mean(axis=1)).sum()

    temperature = pooled.analysis["temperature"]
    best = minimize_scalar(loss, bounds=(-3, 3)).x
    assert np.log2(temperature) == pytest.approx(best, abs=1 / 8)
    predictions = pooled.model.predict(pooled.pixels.transpose(0, 2, 3, 1))
    confidence = np.array([one.confidence for one in predictions])
    expected = np.exp(log_softmax(pooled.logits / temperature, axis=1)).max(axis=1)
    np.testing.assert_allclose(confidence, expected, atol=1e-5)
    is_right = pooled.logits.argmax(axis=1) == pooled.labels
    curve = pooled.analysis["validation"]["calibrated"]
    np.testing.assert_allclose(
        [curve["accuracy"], curve["confidence"]],
        calibration_curve(is_right, confidence, n_bins=10),
        atol=1e-5,
    )


@pytest.mark.filterwarnings("ignore")
def test_fisher_score_redundancy_and_mask_overlap(pooled):
    found = pooled.analysis["validation"]
    for part in ("features", "kept", "inactive"):
        ratios = f_classif(pooled.parts[part], pooled.labels)[0] / (len(pooled.labels) - 2)
        assert found["fisher"][part] == pytest.approx(np.nanmean(ratios), rel=1e-4)
    correlations = np.abs(np.corrcoef(pooled.parts["kept"].T))
    assert found["redundancy"] == pytest.approx(np.nanmean(correlations), rel=1e-4)
    masks = [pooled.parts["mask"][pooled.sites == site].mean(axis=0) for site in range(3)]
    cosines = np.array(pooled.analysis["overlap"]["cosines"])[:3, :3]
    np.testing.assert_allclose(1 - cosines, 1 - cosine_similarity(masks), rtol=0.02, atol=3e-7)


def test_the_shortcut_score(pooled):
    altered = pooled.model.predict(counterfactuals(pooled.pixels, CPU).transpose(0, 2, 3, 1))
    after = np.array([one.log_probabilities.argmax() for one in altered])
    changed = np.mean(after != pooled.logits.argmax(axis=1))
    assert pooled.analysis["validation"]["shortcut"] == pytest.approx(changed)
    assert changed > 0.1


@pytest.mark.parametrize("latent", ["s", "z", "c"])
def test_the_probes(pooled, latent):
    inputs, fit = pooled.parts[latent], pooled.is_fitted
    penalty = 0.1 * inputs[fit].var(axis=0).mean() * fit.sum()
    for kind, truth in (("class", pooled.labels), ("site", pooled.sites)):
        ridge = Ridge(penalty).fit(inputs[fit], np.eye(truth.max() + 1)[truth[fit]])
        accuracy = np.mean(ridge.predict(inputs[~fit]).argmax(axis=1) == truth[~fit])
        assert pooled.analysis["probes"][kind][latent] == pytest.approx(accuracy, abs=0.01)


def test_noise_is_unfamiliar_and_the_sources_are_not(pooled):
    noise = np.random.default_rng(0).integers(0, 256, (50, 8, 8, 3), np.uint8)
    own, other = (
        np.mean([one.unfamiliar for one in pooled.model.predict(images)])
        for images in (pooled.pixels.transpose(0, 2, 3, 1), noise)
    )
    assert own < 0.03
    assert other > 0.9


def test_the_interval_is_wilsons():
    expected = binomtest(17, 20).proportion_ci(method="wilson")
    assert wilson_interval(0.85, 20) == pytest.approx(tuple(expected))


def test_grad_cam_is_the_class_activation_map_under_a_linear_head(domains):
    settings = {"backbone": "timm:test_resnet", "pretrained": False, "image_size": 64, "rounds": 1}
    run = fedcausal_app.run(**FOLDER_RUN | settings | {"method": "fedavg"}, data=domains)
    model, images = fedcausal_app.load(run, "cpu"), torch.rand(3, 3, 64, 64)
    network, backbone = model.network, model.network.backbone
    with torch.no_grad():
        maps = backbone.network.forward_features((images - backbone.mean) / backbone.std)
        weights = network.head.weight[network(images).argmax(1)] - network.head.weight.mean(0)
        heat = torch.einsum("nc,nchw->nhw", weights, maps).relu()[:, None]
    heat = torch.nn.functional.interpolate(heat, 64, mode="bilinear")[:, 0]
    assert heat.any()
    expected = heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-30)
    torch.testing.assert_close(grad_cam(network, images), expected, atol=1e-3, rtol=0)


def test_malformed_sums_cost_the_analysis_and_not_the_run():
    def alter(replies):
        for reply in replies:
            if reply.metadata.message_type in (ANALYSE, TEST):
                field = "sums" if reply.metadata.message_type == ANALYSE else "prediction_sums"
                rewrite(reply.content, {f"{field}/0/x": np.ones(2)})
        return replies

    result = run_on_grid(TappedGrid(alter=alter), **RUN)[0].result
    assert (len(result["tests"]), len(result["warnings"])) == (1, 4)
    assert ["sums were missing or unusable" in text for text in result["skipped"]] == [True, True]
