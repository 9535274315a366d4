"""A method that sends arrays of the model's size leaves out the parameters that do not train."""

import numpy as np
import pytest
import user_methods
from support import quick_run, weights_of

from fedcausal_app.common.arrays import select
from fedcausal_app.methods import registry
from fedcausal_app.stored.arrays import read_arrays


@pytest.mark.parametrize(("name", "prefix"), [("scaffold", ""), ("fedsdr", "shortcut/")])
def test_a_frozen_layer_is_in_neither_the_extras_nor_the_broadcast(name, prefix, monkeypatch):
    frozen, sent = {}, set()

    class PartlyFrozen(registry.load(name)):
        def build_model(self, backbone, classes):
            model = super().build_model(backbone, classes)
            key, parameter = next(model.named_parameters())
            frozen.setdefault(key, parameter.requires_grad_(False).numpy().copy())
            return model

        def aggregate(self, state, updates, server):
            sent.update(*(update.extras for update in updates), state.broadcast)
            return super().aggregate(state, updates, server)

    monkeypatch.setattr(user_methods, "PartlyFrozen", PartlyFrozen, raising=False)
    run = quick_run(method="user_methods:PartlyFrozen")
    ((key, start),) = frozen.items()
    assert f"{prefix}head.weight" in sent
    assert not [one for one in sent if one.endswith(key)]
    broadcast = select(read_arrays(run.folder / "checkpoint/round-000002.safetensors"), "broadcast")
    assert np.abs(broadcast[f"{prefix}head.weight"]).max() > 0
    np.testing.assert_array_equal(weights_of(run.folder)[key], start)
