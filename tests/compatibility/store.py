"""Make `stored-RELEASE.tar.xz`: what a user of that release has on disk.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python store.py RELEASE

It works in /stored, which the tests replace with their own folder. The encoders have random
weights, and the federation's keys protect nothing.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import torch
import transformers
from stored_images import write_images

import fedcausal_app

RELEASE, ROOT, HERE = sys.argv[1], Path("/stored"), Path(__file__).absolute().parent
FEDCAUSAL = [sys.executable, "-m", "fedcausal_app"]
CLIP, VIT = (f"hf:local-dir:{ROOT}/encoders/{name}" for name in ("clip", "swapping"))
COMMON = {"data": "./digits", "target": "blue", "engine": "inline", "profile": "cpu"}
COMMON |= {"local_steps": 2, "lr_schedule": "constant", "report": False, "progress": False}
TINY = {"method": "fedavg", "backbone": "mlp", "image_size": 4}
RUNS = {
    "private state": TINY | {"method": "feduni"},
    "clip without a tokenizer": {"method": "caufed-clip", "backbone": CLIP},
    "clip that trains": {"method": "fedavg", "backbone": CLIP},
    "swapped colours": {"method": "fedcausal", "backbone": VIT},
    "adapted": {"method": "fedcausal", "backbone": CLIP, "adapt": True},
    "secure": TINY | {"secure_aggregation": True},
    "odd folder": TINY | {"data": "./odd", "images_per_domain": 30},
    "odd table": TINY | {"data": "odd/labels.csv"},
}
if RELEASE == "0.2":
    tuned = {"backbone": VIT, "tune": "lora", "lora_rank": 2, "interventions": "zoom,gamma"}
    RUNS |= {"lora": tuned | {"average_views": 0}, "views": tuned | {"average_views": 2}}
    RUNS["odd folder"] |= {"layout": "site/class"}
    RUNS["odd table"] |= {"columns": {"site": "site"}}
    for name in ("swapped colours", "adapted"):
        RUNS[name] |= {"average_views": 0}


def write_encoders():
    torch.manual_seed(0)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 1}
    vision = tower | {"image_size": 16, "patch_size": 4}
    text = tower | {"vocab_size": 8, "max_position_embeddings": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained("encoders/clip")
    transformers.CLIPImageProcessor(size=16, crop_size=16).save_pretrained("encoders/clip")
    transformers.ViTModel(transformers.ViTConfig(**vision)).save_pretrained("encoders/swapping")
    transformers.MobileViTImageProcessor(size=16, crop_size=16).save_pretrained("encoders/swapping")


def write_predictions(model, images):
    found = fedcausal_app.load(model).predict(images)
    rows = [[one.label, one.unfamiliar, one.probabilities.round(6).tolist()] for one in found]
    Path(model, "predictions.json").write_text(json.dumps(rows))


def write_runs():
    for name, own in RUNS.items():
        settings = COMMON | own
        run = fedcausal_app.run(**settings, rounds=1, out=f"runs/{name}")
        write_predictions(run.folder, "odd/blue" if "odd" in name else "digits/blue")
        longer = fedcausal_app.run(**settings, rounds=2, out=f"longer/{name}")
        shutil.copy(longer.folder / "result.json", run.folder / "after-two-rounds.json")
    if RELEASE == "0.2":
        goals = {"positive": "one", "sensitivity": 0.7, "coverage": 0.8}
        fedcausal_app.calibrate("runs/lora", "digits/blue", out="calibrated", **goals)
        write_predictions("calibrated", "digits/blue")
    # On the bundled digits, since the names of a comparison's runs depend on the data's path.
    settings = COMMON | TINY | {"data": "colored-digits", "target": None, "method": None}
    settings |= {"clients": 2, "test_p": "0.1", "rounds": 1, "report": True}
    fedcausal_app.compare(**settings, methods="fedavg,fedprox", out="comparison")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def write_federation():
    sites = ["grey", "yellow"]
    init = ["deploy", "init", "--sites", ",".join(sites), "--host", "127.0.0.1"]
    init += ["--port", free_port(), "--control-port", free_port(), "--out", "federation"]
    subprocess.run([*FEDCAUSAL, *init], check=True)
    services = [subprocess.Popen([*FEDCAUSAL, "deploy", "server", "federation"])]
    time.sleep(20)
    for name in sites:
        profile = Path("federation/sites", name, "site.yaml")
        profile.write_text(
            profile.read_text().replace("data: images", f"data: ../../../digits/{name}")
        )
        services.append(subprocess.Popen([*FEDCAUSAL, "deploy", "site", profile.parent]))
    try:
        settings = COMMON | TINY | {"method": "feduni", "data": None, "target": None}
        fedcausal_app.run(**settings | {"engine": "federation"}, rounds=1, out="runs/deployed")
    finally:
        for service in reversed(services):
            service.terminate()
            service.wait()


def without_owner(entry):
    is_scratch = {"flwr", "buffers", "__pycache__"} & {*Path(entry.name).parts}
    if is_scratch or entry.name.endswith((".lock", "worker.json", ".html", ".pdf", ".svg")):
        return None
    entry.uname = entry.gname = ""
    return entry


assert fedcausal_app.__version__.startswith(RELEASE)
ROOT.mkdir()
os.chdir(ROOT)
write_images(ROOT)
write_encoders()
write_runs()
write_federation()
with tarfile.open(HERE / f"stored-{RELEASE}.tar.xz", "w:xz") as archive:
    for name in ("encoders", "runs", "calibrated", "comparison", "federation"):
        if os.path.exists(name):
            archive.add(name, filter=without_owner)
shutil.rmtree(ROOT)
