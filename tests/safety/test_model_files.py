"""A model's files cannot make it download or run anything, and the hub's revisions are pinned."""

import json
import shutil
import socketserver
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from support import QUICK, with_python_path

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.models.backbones import build_backbone

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub():
    """A hub on loopback. It answers each request with `hub.status(path)`, and records it."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(self.path)
            self.send_response(server.status(self.path))
            self.send_header("X-Error-Code", "EntryNotFound" * (server.status(self.path) == 404))
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD  # noqa: N815

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status = [], lambda path: 404
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def python_with(hub, code):
    own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_address[1]}", "HF_HUB_OFFLINE": "0"}
    own |= {"HF_HOME": str(Path("hf").absolute()), "NO_PROXY": "127.0.0.1"}
    environment = with_python_path(Path.cwd()) | own
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def edited(folder, copy, name, change):
    shutil.copytree(folder, copy)
    config = json.loads(Path(copy, name).read_text())
    change(config)
    Path(copy, name).write_text(json.dumps(config))
    return Path(copy).absolute()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
@pytest.mark.parametrize("pretrained", [True, False])
def test_kernels_that_a_config_names_are_not_used(hf_clip, key, pretrained):
    def change(config):
        config[key] = config["vision_config"][key] = "kernels-community/flash-attn"

    folder = edited(hf_clip, "kernels", "config.json", change)
    backbone = build_backbone(f"hf:local-dir:{folder}", None, pretrained)
    assert backbone.network.model.config._attn_implementation == "sdpa"
    assert backbone(torch.zeros(1, 3, 16, 16)).shape == (1, 32)


def test_an_adapter_or_a_quantised_model_is_refused(hf_clip):
    quantised = {"quantization_config": {"quant_method": "mxfp4"}}
    folder = edited(hf_clip, "copy", "config.json", lambda config: config.update(quantised))
    with pytest.raises(InputError, match="is quantised"):
        build_backbone(f"hf:local-dir:{folder}", None, True)
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "someone/else"}')
    with pytest.raises(InputError, match="is a PEFT adapter"):
        build_backbone(f"hf:local-dir:{folder}", None, True)


BUILD = """
from fedcausal_app import InputError
from fedcausal_app.models.backbones import build_backbone
for name in {}:
    try:
        build_backbone(name, None, True)
    except InputError:
        print("refused")
"""


def test_a_model_in_a_folder_asks_the_hub_for_nothing(hub, clip):
    def text_tower(config):
        config["model_cfg"]["text_cfg"]["hf_model_name"] = "someone/else"

    def image_tower(config):
        config["model_cfg"]["vision_cfg"]["timm_model_name"] = "hf-hub:someone/else"

    changes = text_tower, image_tower
    folders = [edited(clip, one.__name__, "open_clip_config.json", one) for one in changes]
    names = [f"open_clip:local-dir:{folder}" for folder in folders]
    assert python_with(hub, BUILD.format(names)) == ["refused", "refused"]
    assert hub.asked == []


def test_a_text_tower_that_names_code_is_refused(clip):
    Path("tower").mkdir()
    Path("tower/config.json").write_text('{"auto_map": {"AutoConfig": "code.Config"}}')

    def change(config):
        config["model_cfg"]["text_cfg"]["hf_model_name"] = "tower"

    folder = edited(clip, "copy", "open_clip_config.json", change)
    with pytest.raises(InputError, match="asks for code that is not installed, by 'auto_map'"):
        build_backbone(f"open_clip:local-dir:{folder}", None, True)


def test_a_default_is_pinned_and_only_a_missing_file_has_a_substitute(hub):
    hub.status = lambda path: 403 if "resnet" in path else 404
    python_with(hub, BUILD.format(["timm:resnet18.a1_in1k", "hf:someone/else"]))
    assert [*dict.fromkeys(hub.asked)] == [
        "/timm/resnet18.a1_in1k/resolve/491b427b45c94c7fb0e78b5474cc919aff584bbf/model.safetensors",
        "/someone/else/resolve/main/model.safetensors",
        "/someone/else/resolve/main/pytorch_model.bin",
        "/someone/else/resolve/main/model.safetensors.index.json",
    ]


def test_a_model_keeps_its_encoders_commit_when_the_hubs_main_moves(hf_clip, domains, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    repository = Path("hub/models--someone--clip")
    shutil.copytree(hf_clip, repository / "snapshots" / OLD)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(OLD)
    settings = QUICK | {"method": "fed3r", "backbone": "hf:someone/clip", "target": "blue"}
    run = fedcausal_app.run(**settings, data=domains)

    moved = shutil.copytree(hf_clip, repository / "snapshots" / NEW)
    (moved / "model.safetensors").write_bytes(b"other weights")
    (repository / "refs" / "main").write_text(NEW)
    found = fedcausal_app.evaluate(run, domains / "blue")
    assert found["accuracy"] == run.result["tests"]["blue"]["accuracy"]
