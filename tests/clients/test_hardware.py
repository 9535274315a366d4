"""GPUs are pretended here. These tests cover the choices, not computing on a GPU."""

import os
from pathlib import Path

import pytest
import torch
from support import call_main, quick_run

from fedcausal_app import InputError
from fedcausal_app.common import hardware
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.models.backbones import Backbone


def pretend(monkeypatch, gpus=0, mps=False, bf16=True, fault=None):
    def try_gpu(device):
        if fault:
            raise RuntimeError(fault)

    monkeypatch.setattr(hardware, "_try_gpu", try_gpu)
    monkeypatch.setattr(hardware, "_has_nvidia_gpu", lambda: bool(gpus or fault))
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


def test_a_run_says_why_it_left_the_gpu_idle(monkeypatch):
    pretend(monkeypatch, 0, fault="driver is too old")
    result = quick_run(device="auto", method="fedavg").result
    assert result["sites"]["client-0"]["device"] == "cpu"
    assert any("too old" in text and "Install a build" in text for text in result["warnings"])


@pytest.mark.parametrize(("gpus", "fault"), [(1, "no kernel image"), (0, "driver is too old")])
def test_a_gpu_that_cannot_compute_is_named_and_not_used(monkeypatch, capsys, gpus, fault):
    pretend(monkeypatch, gpus, fault=fault)
    assert hardware.choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match=fault):
        hardware.choose_device("cuda")
    status, output, _ = call_main(capsys, monkeypatch, "doctor")
    assert (status, fault in output) == (1, True)


def test_a_full_card_is_not_blamed_on_the_build(monkeypatch):
    pretend(monkeypatch, 1, fault="CUDA error: out of memory")
    with pytest.raises(InputError, match=r"full or in use(?!.*Install)"):
        hardware.choose_device("cuda")


def test_micro_batch_limits_a_frozen_encoder(on_clip, cold_cache, monkeypatch):
    sizes, view = [], Backbone.view

    def watching(backbone, images, *arguments):
        sizes.append(len(images))
        return view(backbone, images, *arguments)

    monkeypatch.setattr(Backbone, "view", watching)
    on_clip(method="fed3r", micro_batch=3)
    assert max(sizes) == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch that finds no GPU")
def test_an_idle_card_is_found_through_the_driver_and_pytorch_gives_the_reason(monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla V100'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_has_nvidia_gpu", hardware._has_nvidia_gpu.__wrapped__)
    assert "cannot compute on this machine's GPU (" in hardware.gpu_fault()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # hidden on purpose
    assert hardware.gpu_fault() is None


@pytest.mark.parametrize("is_wanted", [False, True])
def test_deterministic_holds_while_a_site_trains_and_no_longer(monkeypatch, is_wanted):
    seen, start = set(), FedAvg.start

    def watching(method, local):
        seen.add(torch.are_deterministic_algorithms_enabled())
        start(method, local)

    monkeypatch.setattr(FedAvg, "start", watching)
    quick_run(method="fedavg", deterministic=is_wanted)
    assert (seen, torch.are_deterministic_algorithms_enabled()) == ({is_wanted}, False)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["fedavg", "feduni", "fedcausal"])
def test_deterministic_runs_repeat_on_a_gpu(method):
    settings = {"method": method, "backbone": "cnn", "profile": "gpu", "deterministic": True}
    assert len({quick_run(**settings).result["final_weights_sha256"] for _ in range(2)}) == 1


def test_a_python_without_ray_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr("fedcausal_app.engines.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"3\.11 to 3\.14.*--engine inline"):
        quick_run(engine="ray")
