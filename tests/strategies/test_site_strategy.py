import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.serverapp.strategy import Strategy
from messages import (
    arrays_in,
)
from scipy.special import softmax
from support import TappedGrid, quick_run, rounds_of

from fedcausal_app.common.arrays import sha256
from fedcausal_app.datasets import open_data
from fedcausal_app.engines.inline import InlineGrid
from fedcausal_app.server import replies, transport
from fedcausal_app.strategies import FedCausal, FedUni, SiteStrategy

SMALL = {"clients": 3, "rounds": 2, "local_steps": 2, "profile": "cpu"}


def train(strategy, grid):
    strategy.start(grid, strategy.connect(grid))
    return strategy.history.state.weights


def test_feduni_is_a_flower_strategy_that_needs_no_arguments():
    strategy, grid = FedUni(), InlineGrid()
    assert isinstance(strategy, Strategy)
    result = strategy.start(
        grid, strategy.connect(grid), 2, evaluate_fn=lambda number, _: MetricRecord({"n": number})
    )
    assert result.arrays["head.weight"].numpy().shape == (2, 256)
    assert list(result.train_metrics_clientapp) == list(result.evaluate_metrics_clientapp) == [1, 2]
    assert list(result.evaluate_metrics_serverapp) == [0, 1, 2]
    assert result.evaluate_metrics_clientapp[2]["accuracy"] > 0.8


def test_neither_node_count_nor_reply_order_changes_the_weights():
    grids = [TappedGrid(1), TappedGrid(2, lambda replies: replies[::-1]), TappedGrid(9)]
    assert len({sha256(train(FedUni(**SMALL), grid)) for grid in grids}) == 1


def test_a_second_start_inherits_no_private_state():
    strategy, grid = FedUni(**SMALL | {"rounds": 3}, fraction_train=0.34), InlineGrid()
    initial = strategy.connect(grid)
    first, second = (strategy.start(grid, initial).arrays["head.weight"].numpy() for _ in range(2))
    assert np.array_equal(first, second)


def test_the_joined_recipe_averages_both_papers_modules_over_a_frozen_clip(clip):
    strategy = FedCausal(preset="joined", backbone=f"open_clip:local-dir:{clip}", **SMALL)
    shared = train(strategy, InlineGrid())
    assert {name.split(".")[0] for name in shared} == {"compressor", "causal", "head"}
    assert strategy.method.views.train == 2
    assert shared["causal.q_c.network.2.weight"].any()  # it starts at zero


def test_no_message_holds_the_generator():
    grid = TappedGrid()
    shared = train(FedUni(**SMALL), grid)
    assert {name.split(".")[0] for name in shared} == {"backbone", "head", "compressor"}
    values = sum(array.size for array in shared.values())
    carried = 0
    for message in grid.traffic:
        assert set(message.content) == {"arrays", "config"}
        assert len(message.content["config"]["info"]) < 3000  # the settings, and no weights
        if arrays := arrays_in(message.content):
            assert set(arrays) == {f"weights/{name}" for name in shared}
            assert [array.shape for array in message.content["arrays"].values()] == [(values,)]
            carried += 1
    assert carried == 3 * (2 + 2 + 1)  # each site: two rounds down and up, and the last pass down


def test_a_round_of_full_batch_steps_is_one_step_on_the_pooled_data():
    settings = SMALL | {"rounds": 1, "local_steps": 1, "batch_size": 9999, "optimizer": "sgd"}
    strategy, grid = SiteStrategy(**settings, method="fedavg", lr=0.5), InlineGrid()
    initial = strategy.connect(grid)
    before = strategy.history.state.weights
    strategy.start(grid, initial)

    data, preprocessing = open_data(strategy.settings), strategy.federation.plan.preprocessing
    splits = [data.load(site, preprocessing).splits["train"] for site in data.sources]
    assert len({len(split) for split in splits}) > 1
    x = np.concatenate([split.inputs(slice(None)) for split in splits]).reshape(-1, 192) / 255
    y = np.eye(2)[np.concatenate([split.labels for split in splits])]
    z = np.maximum(x @ before["backbone.network.1.weight"].T + before["backbone.network.1.bias"], 0)
    gradient = (
        (softmax(z @ before["head.weight"].T + before["head.bias"], axis=1) - y).T @ z / len(y)
    )
    after = strategy.history.state.weights["head.weight"]
    np.testing.assert_allclose(after, before["head.weight"] - 0.5 * gradient, atol=1e-6)


def test_every_source_validates_whether_or_not_it_trains():
    records = rounds_of(quick_run(method="fedavg", clients=4, fraction_train=0.5, rounds=4))
    trainers = [{site for site, log in r["sites"].items() if "train" in log} for r in records]
    assert [len(sites) for sites in trainers] == [2] * 4
    assert len({frozenset(sites) for sites in trainers}) > 1
    for record in records:
        accuracies = [log["validation"]["accuracy"] for log in record["sites"].values()]
        assert len(accuracies) == 4
        assert record["validation"]["accuracy"] == pytest.approx(np.mean(accuracies))


@pytest.mark.parametrize("method", ["scaffold", "fedomg", "fedsdr", "fedcausal", "fedavg+median"])
def test_replies_that_wait_on_disk_give_the_same_weights(method, monkeypatch):
    in_memory = train(SiteStrategy(**SMALL, method=method), InlineGrid())
    monkeypatch.setattr(replies, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(transport, "_BYTES_AT_ONCE", 0)
    assert sha256(train(SiteStrategy(**SMALL, method=method), InlineGrid())) == sha256(in_memory)
