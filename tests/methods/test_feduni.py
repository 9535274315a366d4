import numpy as np
import pytest
import torch
from scipy.special import expit, logsumexp
from support import final_hash, quick_run, rounds_of, site_round

from fedcausal_app import InputError
from fedcausal_app.methods import registry
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.stored.arrays import read_arrays

LABELS = np.array([0, 2, 1, 2, 0])


def cross_entropy(logits, labels):
    return np.mean(logsumexp(logits, axis=1) - logits[np.arange(len(labels)), labels])


def features(w, x):
    flat = x.reshape(len(x), -1)
    return np.maximum(flat @ w["backbone.network.1.weight"].T + w["backbone.network.1.bias"], 0)


def mask(w, z):
    hidden = np.maximum(z @ w["compressor.0.weight"].T + w["compressor.0.bias"], 0)
    return expit(hidden @ w["compressor.2.weight"].T + w["compressor.2.bias"])


def head(w, z):
    return z @ w["head.weight"].T + w["head.bias"]


def test_a_step_follows_algorithm_1_and_the_papers_equations():
    options = {"alpha": 0.3, "beta": 0.7, "lambda": 0.2, "temperature": 0.5}
    settings = resolve({"optimizer": "sgd", "lr": 0.1, "feduni": options})
    method = registry.create(settings)
    torch.manual_seed(0)
    model = method.build_model(build_backbone("mlp", 4), ["a", "b", "c"])
    model.head.reset_parameters()
    local = site_round(settings, model)
    method.start(local)
    images = torch.rand(5, 3, 4, 4)
    x, cf = (
        images.numpy(),
        method.generator.network(images, local.random("counterfactuals")).detach().numpy(),
    )

    def weights():
        return model.get_weights() | {
            "generator.decode": method.generator.network.decode.detach().clone()
        }

    snapshots, descend = [weights()], local.descend
    local.descend = lambda *arguments: (descend(*arguments), snapshots.append(weights()))
    losses = {k: v.item() for k, v in method.step(local, images, torch.tensor(LABELS)).items()}

    moved = [
        {name.split(".")[0] for name in old if not np.array_equal(old[name], new[name])}
        for old, new in zip(snapshots, snapshots[1:], strict=False)  # noqa: RUF007
    ]
    assert moved == [{"generator"}, {"backbone", "head"}, {"compressor", "head"}]

    def norm(values):
        return np.abs(values).mean(axis=(1, 2, 3))

    w, later = snapshots[0], snapshots[2]
    z, z_cf = features(w, x), features(w, cf)
    m = mask(w, z)
    cosines = z @ z_cf.T / np.outer(np.linalg.norm(z, axis=1), np.linalg.norm(z_cf, axis=1))
    expected = {
        "generator": np.mean(-norm(cf - x) / norm(cf) + 0.3 * np.abs(norm(cf) - norm(x))),
        "loss": sum(cross_entropy(head(w, view), LABELS) for view in (z, z_cf, (1 - m) * z))
        + 0.7 * cross_entropy(cosines / 0.5, np.arange(5)),
        "compressor": cross_entropy(head(later, m * z), LABELS)
        - 0.2 * cross_entropy(head(later, (1 - m) * z), LABELS),
    }
    assert losses == pytest.approx(expected, rel=1e-5)

    w = snapshots[-1]
    z = features(w, x)
    np.testing.assert_allclose(model(images).detach(), head(w, mask(w, z) * z), atol=1e-5)


def test_without_generator_and_compressor_it_is_fedavg_with_equal_weights():
    bare = quick_run(lr=0.01, feduni={"generator": False, "compressor": False})
    assert final_hash(bare) == final_hash(quick_run(lr=0.01, method="fedavg", weighting="equal"))
    assert final_hash(bare) != final_hash(quick_run(lr=0.01, method="fedavg"))


def test_every_switch_changes_the_result():
    switches = [{name: False} for name in ("generator", "train-generator", "compressor")]
    switches += [{}, {"adversarial": False}, {"generator-form": "printed"}, {"texture": 1}]
    switches += [{name: 0} for name in ("alpha", "beta", "lambda")]
    hashes = {final_hash(quick_run(clients=1, feduni=options)) for options in switches}
    assert len(hashes) == len(switches)


def test_the_generator_and_its_optimiser_last_across_the_rounds_that_a_site_sits_out():
    run = quick_run(rounds=6, fraction_train=0.34)
    visited = [site for r in rounds_of(run) for site, log in r["sites"].items() if "train" in log]
    assert len(visited) == 6
    for site in set(visited):
        state = read_arrays(max(run.folder.glob(f"sites/*/{site}/round-*")))
        assert state["generator/optimizer/0/step"] == 3 * visited.count(site)


def test_it_resists_a_colour_shortcut_that_fedavg_takes():
    fedavg, feduni = (
        quick_run(method=method, clients=10, rounds=15, local_steps=5).result["tests"]
        for method in ("fedavg", "feduni")
    )
    assert feduni["p=0.9"]["accuracy"] > 0.85
    assert feduni["p=0.0"]["accuracy"] > fedavg["p=0.0"]["accuracy"] + 0.2


def test_its_generator_is_refused_on_cached_features(on_clip):
    with pytest.raises(InputError, match="needs images"):
        on_clip(method="feduni", frozen=True)
