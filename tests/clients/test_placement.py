"""Device placement without a GPU. A tensor on the `meta` device cannot be mixed with the CPU's,
and has no values, so a step that waits for one fails too."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from support import FOLDER_RUN, final_hash

import fedcausal_app
from fedcausal_app.clients import handlers, simulated
from fedcausal_app.clients.training import SiteRound
from fedcausal_app.common import hardware
from fedcausal_app.methods import registry
from fedcausal_app.protocol.failures import pack_error

META = torch.device("meta")
TRAINING = [name for name in registry.METHODS if name not in ("fed3r", "zero-shot", "promptfl")]


class OnMeta(SiteRound):
    def random(self, purpose):
        return torch.Generator()

    def autocast(self):
        return nullcontext()

    @property
    def _scaler(self):
        return torch.GradScaler("cpu", enabled=False)


class DoneError(BaseException):
    pass


@pytest.mark.parametrize("method", TRAINING)
def test_a_step_stays_on_its_device_and_never_waits_for_it(method, domains, on_clip, monkeypatch):
    def step_on_meta(chosen, local):
        local.model.to(META)
        moved = {name: tensor.to(META) for name, tensor in local.broadcast.items() if tensor.ndim}
        local = OnMeta(**vars(replace(local, device=META, broadcast=local.broadcast | moved)))
        chosen.start(local)
        local.model.train()
        for images, labels in local.training_batches():
            assert {value.device for value in chosen.step(local, images, labels).values()} == {META}
        raise DoneError

    monkeypatch.setattr(handlers, "train", step_on_meta)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    settings = FOLDER_RUN | {
        "method": method,
        "data": domains,
        "local_steps": 2,
        "augment": "standard",
    }
    settings["fedcausal"] = {"weight": 0.5, "causal": True, "compressor": True}
    run = on_clip if method in ("fedclip", "faa-clip") else None
    with pytest.raises(DoneError):
        run(method=method) if run else fedcausal_app.run(**settings)
    simulated.runtime_for.cache_clear()


def test_data_that_stays_on_the_device_gives_the_same_weights(domains, monkeypatch):
    streamed = fedcausal_app.run(**FOLDER_RUN, data=domains)
    monkeypatch.setattr(hardware, "room_for_data", lambda device: 48 * 3 * 8 * 8)  # for one site
    assert final_hash(fedcausal_app.run(**FOLDER_RUN, data=domains)) == final_hash(streamed)


@pytest.mark.parametrize(
    ("is_native", "size", "chosen"), [(1, 96, "bf16"), (0, 96, "fp32"), (1, 32, "fp32")]
)
def test_a_cpu_takes_bfloat16_where_it_pays_and_records_it(
    is_native, size, chosen, domains, monkeypatch
):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda: is_native)
    settings = {
        "backbone": "timm:test_resnet",
        "pretrained": False,
        "image_size": size,
        "rounds": 1,
    }
    settings |= {"precision": "auto", "local_steps": 1, "batch_size": 2, "images_per_domain": 6}
    run = fedcausal_app.run(**FOLDER_RUN | settings | {"target": None}, data=domains)
    assert f"precision: {chosen}" in (run.folder / "config.yaml").read_text()


def test_running_out_of_memory_names_the_setting():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (caught.value, torch.OutOfMemoryError("CUDA"), MemoryError()):
        assert "Set a lower 'micro-batch'" in pack_error(error).reason
