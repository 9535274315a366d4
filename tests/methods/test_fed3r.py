import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from support import weights_of

from fedcausal_app.datasets import open_data
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.planning.resolve import resolve


@pytest.mark.parametrize("clients", [2, 7])
def test_it_is_the_ridge_regression_on_the_pooled_images(on_clip, clients):
    run = on_clip(method="fed3r", clients=clients, fed3r={"lambda": 3})
    settings = resolve({"config": run.folder / "config.yaml"})
    encoder, data = build_backbone(settings.backbone, pretrained=True).eval(), open_data(settings)
    splits = [data.load(site, encoder.preprocessing).splits["train"] for site in data.sources]
    pixels = np.concatenate([split.inputs(slice(None)) for split in splits])
    with torch.no_grad():
        features = encoder(torch.from_numpy(pixels) / 255).double().numpy()
    targets = np.eye(3)[np.concatenate([split.labels for split in splits])]
    ridge = Ridge(3, fit_intercept=False).fit(np.c_[features, np.ones(len(features))], targets)
    expected = ridge.coef_ / np.linalg.norm(ridge.coef_[:, :-1], axis=1, keepdims=True)

    weights = weights_of(run)
    assert np.c_[weights["head.weight"], weights["head.bias"]] == pytest.approx(expected, abs=1e-4)
    assert (run.result["rounds"], run.result["selected_round"]) == (0, 0)
