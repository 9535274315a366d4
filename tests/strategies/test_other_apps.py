"""Our strategies with other people's clients, and theirs with ours."""

from functools import cache

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as stock
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedcausal_app import InputError, RunError
from fedcausal_app.clients.own import OwnSite, client_app
from fedcausal_app.engines.inline import InlineGrid
from fedcausal_app.protocol.packing import from_record, to_record
from fedcausal_app.strategies import CauFedCLIP, FedOMG, FedUni, RobustFedAvg, SiteStrategy

START = {"w": np.zeros(2, np.float32), "norm.num_batches_tracked": np.array(4)}
STEPS = np.array([[1, 0], [0, 2], [3, 3]], np.float32)


def stock_grid(spoil=lambda site, arrays, metrics: None):
    app = ClientApp()

    @app.train()
    def train(message, context):
        site, arrays = context.node_config["partition-id"], from_record(message.content["arrays"])
        arrays = {
            name: np.asarray(one + (STEPS[site] if one.ndim else 2)) for name, one in arrays.items()
        }
        metrics = {"num-examples": 10 * (site + 1), "loss": 0.5}
        spoil(site, arrays, metrics)
        content = RecordDict({"mine": to_record(arrays), "log": MetricRecord(metrics)})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        accuracy = [0.5, 1.0, float("nan")][context.node_config["partition-id"]]
        metrics = MetricRecord({"num-examples": 1, "accuracy": accuracy})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return InlineGrid(3, app)


def one_round(strategy, grid):
    return from_record(strategy.start(grid, to_record(START), 1).arrays)


def test_it_averages_as_flower_does_but_keeps_integers():
    result = RobustFedAvg().start(stock_grid(), to_record(START), 1)
    ours, theirs = from_record(result.arrays), one_round(stock.FedAvg(), stock_grid())
    np.testing.assert_allclose(ours["w"], theirs["w"], rtol=1e-6)
    assert list(ours) == list(START)
    assert (ours["norm.num_batches_tracked"].dtype, ours["norm.num_batches_tracked"]) == (
        np.int64,
        6,
    )
    assert result.evaluate_metrics_clientapp[1]["accuracy"] == 0.75


@pytest.mark.parametrize(
    ("arrays", "metrics"),
    [
        ({"w": np.array([np.inf, 0], np.float32)}, {}),
        ({"w": np.zeros(1, np.float32)}, {}),
        ({"more": np.zeros(1)}, {}),
        ({}, {"num-examples": -3}),
        ({}, {"num-examples": 0}),
        ({}, {"num-examples": [1, 2]}),
        ({}, {"loss": float("nan")}),
        ({}, {"loss": [1.0, 2.0]}),
    ],
)
def test_a_bad_stock_reply_is_left_out(arrays, metrics):
    def spoil(site, *own):
        for values, changes in zip(own, (arrays, metrics), strict=True):
            values.update(changes if site == 2 else {})

    strategy = RobustFedAvg(fraction_evaluate=0)
    np.testing.assert_allclose(one_round(strategy, stock_grid(spoil))["w"], [1 / 3, 4 / 3])
    assert list(strategy.rejected[1]) == [4]


def test_rounds_below_the_quorum_change_nothing_and_then_stop():
    grid = stock_grid(lambda site, arrays, metrics: site and metrics.pop("num-examples"))
    assert not one_round(RobustFedAvg(), grid)["w"].any()
    with pytest.raises(RunError, match="third in a row below the quorum"):
        RobustFedAvg().start(grid, to_record(START), 5)


def test_the_rules_for_stock_clients():
    assert one_round(RobustFedAvg(rule="median"), stock_grid())["w"].tolist() == [1, 2]
    assert np.linalg.norm(one_round(RobustFedAvg(clip_norm=0.1), stock_grid())["w"]) <= 0.1
    mean, bent = (one_round(FedOMG(kappa=kappa), stock_grid()) for kappa in (0, 0.5))
    assert np.linalg.norm(bent["w"] - mean["w"]) == pytest.approx(0.5 * np.linalg.norm(mean["w"]))
    assert bent["norm.num_batches_tracked"].dtype == np.int64


@cache
def trained(**settings):
    small = {
        "clients": 3,
        "local_steps": 2,
        "profile": "cpu",
        "method": "fedavg",
        "backbone": "wrn-40-2",
        "batch_size": 4,
    }
    strategy = SiteStrategy(**small | settings)
    return from_record(strategy.start(InlineGrid(), ArrayRecord(), 1).arrays)


@pytest.mark.parametrize(("theirs", "rule"), [(stock.FedAvg, "mean"), (stock.FedMedian, "median")])
def test_a_stock_strategy_aggregates_for_our_sites(theirs, rule):
    foreign, own = trained(aggregator=theirs(min_available_nodes=9)), trained(server_rule=rule)
    for name in (name for name in own if "running" not in name):
        assert foreign[name].dtype == own[name].dtype
        np.testing.assert_allclose(foreign[name], own[name], atol=1e-6)


def test_a_servers_optimiser_leaves_running_statistics_alone():
    adam, mean = trained(aggregator=stock.FedAdam(eta=1.0)), trained(server_rule="mean")
    variances = [name for name in mean if name.endswith("running_var")]
    assert variances
    assert all(np.array_equal(adam[name], mean[name]) for name in variances)
    assert not np.allclose(adam["head.weight"], mean["head.weight"])


def own_site(context, is_frozen=False):
    """Grey images, and each site numbers the classes in its own way."""
    digits, part = load_digits(n_class=3), context.node_config["partition-id"]
    images = torch.tensor(digits.images[part::2, None] / 16, dtype=torch.float32)
    data = TensorDataset(images, torch.tensor((digits.target[part::2] + part) % 3))
    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
    loaders = DataLoader(data, 16, shuffle=True), DataLoader(data, 64)
    classes = np.roll(["0", "1", "2"], part).tolist()
    return OwnSite(f"site-{part}", network.requires_grad_(not is_frozen), *loaders, classes)


@pytest.mark.parametrize(
    ("kind", "is_frozen"), [(FedUni, False), (CauFedCLIP, False), (CauFedCLIP, True)]
)
def test_users_wrap_their_own_network_and_loaders(kind, is_frozen):
    sites = []

    def load(context):
        sites.append(own_site(context, is_frozen))
        return sites[-1]

    strategy = kind(backbone="own", lr=3e-3, profile="cpu")
    result = strategy.start(InlineGrid(2, client_app(load)), ArrayRecord(), 2)
    assert result.evaluate_metrics_clientapp[2]["accuracy"] > 0.9
    assert any(name.startswith("backbone") for name in result.arrays) != is_frozen
    site = next(site for site in sites if site.name == "site-0")
    images, labels = site.validation.dataset.tensors
    assert (
        site.classifier(strategy, result.arrays)(images).argmax(1) == labels
    ).float().mean() > 0.9


def test_a_wrapped_site_says_what_the_strategy_needs():
    with pytest.raises(InputError, match="Give the strategy backbone='own'"):
        FedUni().start(InlineGrid(2, client_app(own_site)), ArrayRecord(), 1)


def test_our_strategy_tells_a_stock_client_what_to_do():
    with pytest.raises(InputError, match=r"own\.client_app, or .* RobustFedAvg"):
        FedUni(backbone="own").start(stock_grid(), ArrayRecord(), 1)


def test_batches_may_be_dicts():
    digits = load_digits()
    pairs = list(zip(torch.tensor(digits.data[:60] / 16).float(), digits.target[:60], strict=True))

    def weights(make_item):
        def load_site(context):
            loader = DataLoader([make_item(*pair) for pair in pairs], 20)
            return OwnSite("a", nn.Linear(64, 8), loader, loader, list("0123456789"))

        strategy = SiteStrategy(method="fedavg", backbone="own")
        result = strategy.start(InlineGrid(1, client_app(load_site)), ArrayRecord(), 1)
        return result.arrays["head.weight"].numpy().tolist()

    expected = weights(lambda x, y: (x, y))
    assert weights(lambda x, y: {"img": x, "label": y, "index": 0}) == expected
    assert weights(lambda x, y: {"scan": x, "fine_label": y, "path": "a.png"}) == expected
    with pytest.raises(InputError, match=r"'fine', 'coarse' is a tensor of the labels"):
        weights(lambda x, y: {"img": x, "fine": y, "coarse": y})
