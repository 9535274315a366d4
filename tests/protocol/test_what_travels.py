"""Parameters that do not train are sent once at most."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from messages import TRAIN, arrays_in, is_reply
from support import FOLDER_RUN, TappedGrid, final_hash, rounds_of, run_on_grid, weights_of

import fedcausal_app
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.protocol.packing import size_in_bytes
from fedcausal_app.protocol.requests import FrozenWeightsRequest

RESNET = FOLDER_RUN | {"backbone": "torchvision:resnet18", "pretrained": False, "local_steps": 1}
THAW = FOLDER_RUN | {"method": "user_methods:Thaw"}
MB = 10**6


def test_a_resnet_with_one_trainable_block_sends_that_block(domains):
    grid = TappedGrid()
    run, _ = run_on_grid(grid, **RESNET | {"method": "user_methods:OneBlock"}, data=domains)
    assert size_in_bytes(grid.traffic) < 10 * MB  # the whole run, where one model is 45
    assert rounds_of(run)[0]["bytes"]["up"] < 1 * MB  # from two sites
    for message in grid.traffic:
        if message.metadata.message_type == TRAIN:
            sent = [name for name in arrays_in(message.content) if name.endswith(".weight")]
            assert {name.split(".", 2)[-1] for name in sent} == {
                *(f"layer1.0.{part}.weight" for part in ("conv1", "bn1", "conv2", "bn2")),
                "weight",  # the head's
            }

    whole = fedcausal_app.run(**RESNET | {"method": "user_methods:OneBlockSentWhole"}, data=domains)
    assert rounds_of(whole)[0]["bytes"]["up"] > 2 * 44 * MB
    assert final_hash(run) == final_hash(whole)


@pytest.mark.parametrize("mode", [{"secure_aggregation": True}, {"dp": {"epsilon": 40}}])
def test_so_it_does_in_the_privacy_modes(mode, domains):
    grid, settings = TappedGrid(), RESNET | {"method": "user_methods:OneBlock", "rounds": 1}
    run, _ = run_on_grid(grid, **settings | mode, data=domains)
    assert size_in_bytes(grid.traffic) < 12 * MB
    assert sum(array.nbytes for array in weights_of(run).values()) > 44 * MB


def test_a_parameter_that_a_site_thaws_travels_from_then_on(domains):
    first, second = rounds_of(fedcausal_app.run(**THAW, data=domains))
    assert second["bytes"]["up"] > 20 * first["bytes"]["up"]
    assert second["validation"]["loss"] < first["validation"]["loss"]


def test_a_site_that_cannot_build_them_is_sent_them_once_and_again_if_it_loses_them(
    domains, monkeypatch
):
    def times_sent(grid):
        asked = [m for m in grid.traffic if m.metadata.message_type == FrozenWeightsRequest.kind]
        return sum(bool(arrays_in(m.content)) for m in asked if not is_reply(m))

    settings = THAW | {"data": domains, "method": "user_methods:OneBlock", "target": None}
    settings |= {"lr_schedule": "constant"}
    expected = fedcausal_app.run(**settings | {"rounds": 3})
    monkeypatch.setattr(SiteRuntime, "_own_weights", lambda self, classes: {})
    run_on_grid(first := TappedGrid(), **settings, out="out")
    assert times_sent(first) == 3  # sites

    shutil.rmtree(Path("out/sites"))
    run, _ = run_on_grid(second := TappedGrid(), True, **settings | {"rounds": 3}, out="out")
    assert times_sent(second) == 3
    for name, array in weights_of(expected).items():
        np.testing.assert_array_equal(weights_of(run)[name], array)
