"""Every method on an emulation of Apple's MPS: the CPU computes, and refuses what MPS would."""

from contextlib import nullcontext

import pytest
import torch
from support import FOLDER_RUN
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import fedcausal_app
from fedcausal_app.methods import registry

MPS, CPU = torch.device("mps"), torch.device("cpu")


def is_on_mps(value):
    return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "on_mps")


def names(device, value):
    return isinstance(value, torch.device | str) and str(value) == str(device)


class Emulation(TorchFunctionMode):
    """Marks the storage of each tensor that would be on MPS."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        given = tree_leaves((args, kwargs))
        was_there = any(map(is_on_mps, given))
        if was_there and function == torch.Tensor.device.__get__:
            return MPS
        if was_there and function is torch.Tensor.numpy:
            raise TypeError("can't convert mps:0 device type tensor to numpy")
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs or {})
        goes_there = any(names(MPS, one) for one in given)
        leaves = function is torch.Tensor.cpu or any(names(CPU, one) for one in given)
        args, kwargs = tree_map(lambda one: CPU if names(MPS, one) else one, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if function in (torch.Tensor.to, torch.Tensor.cpu) and (
            leaves if was_there else goes_there
        ):
            result = result.clone()
        for tensor in tree_leaves(result) if goes_there or (was_there and not leaves) else ():
            if isinstance(tensor, torch.Tensor):
                if tensor.dtype == torch.float64:
                    raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
                tensor.untyped_storage().on_mps = True
        return result


@pytest.fixture(autouse=True)
def _on_apple_silicon(monkeypatch):
    generator, scaler = torch.Generator, torch.GradScaler
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "GradScaler", lambda *_, **__: scaler("cpu", enabled=False))
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: torch.get_rng_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: None)
    monkeypatch.setattr(
        "fedcausal_app.clients.training.SiteRound.random",
        lambda local, purpose: generator().manual_seed(local.seed(purpose)),
    )


def test_the_emulation_refuses_what_mps_does():
    with Emulation():
        there = torch.ones(2).to(MPS) * 2
        assert (there.device, there.cpu().double().numpy().tolist()) == (MPS, [2, 2])
        for wrong in (there.double, there.numpy, lambda: torch.ones(2).double().to(MPS)):
            with pytest.raises(TypeError):
                wrong()


CASES = [{"method": name} for name in [*registry.METHODS, "local", "pooled"]]
CASES += [{"method": "fedcausal", "frozen": False, "predict_views": 2, "select_by": "auc"}]
CASES += [{"method": "fedcausal", "dp": {"epsilon": 8}, "adapt": True}]
CASES += [{"method": "fedcausal", "secure_aggregation": True}]
CASES += [{"method": "user_methods:SendsDoubles"}]


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(map(str, case.values())))
def test_it_runs_and_predicts(case, domains, clip):
    settings = FOLDER_RUN | {"data": domains, "device": "mps", "local_steps": 1}
    name = case["method"] if case["method"] in registry.METHODS else "fedcausal"
    if registry.load(name).backbone_family != "trained":
        settings |= {"backbone": f"open_clip:local-dir:{clip}", "image_size": None}
    with Emulation():
        run = fedcausal_app.run(**settings | case, quorum=1)
        folder = run.folder / "alone/grey" if case["method"] == "local" else run.folder
        predicted = fedcausal_app.load(folder, "mps").predict(domains / "blue" / "one")
    assert run.result["sites"]["blue"]["device"] == "mps"
    assert (run.result["tests"]["blue"]["count"], len(predicted)) == (60, 20)
    assert not any("Zero-shot was not" in text for text in run.result["warnings"])
