"""GPUs are pretended here. These tests cover the choices, not computing on a GPU."""

import pytest
import torch
from support import quick_run

from fedcausal_app import InputError
from fedcausal_app.clients import hardware


def pretend(monkeypatch, gpus=0, mps=False, bf16=True):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: bf16)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, ("cpu", "fp32")),
        ({"mps": True}, ("mps", "fp32")),
        ({"gpus": 1, "mps": True}, ("cuda", "bf16")),
        ({"gpus": 1, "bf16": False}, ("cuda", "fp16")),
    ],
)
def test_automatic_choices(monkeypatch, machine, expected):
    pretend(monkeypatch, **machine)
    device = hardware.choose_device("auto")
    assert (device.type, hardware.choose_precision("auto", device)) == expected


def test_a_gpu_that_is_not_there_is_an_error(monkeypatch):
    pretend(monkeypatch, gpus=2)
    assert hardware.choose_device("cuda:1").index == 1
    with pytest.raises(InputError, match="found: 2 cuda"):
        hardware.choose_device("cuda:2")


def test_sites_that_flower_left_without_the_servers_gpu_get_the_exact_flag(monkeypatch):
    pretend(monkeypatch)
    assert quick_run(device="auto", method="fedavg").result["warnings"] == []
    monkeypatch.setattr(
        "fedcausal_app.experiment.notices.choose_device", lambda: torch.device("cuda")
    )
    (warning,) = quick_run(device="auto", method="fedavg").result["warnings"]
    assert warning.endswith('--federation-config "client-resources-num-gpus=0.5"')
    assert quick_run(device="cpu", method="fedavg").result["warnings"] == []
