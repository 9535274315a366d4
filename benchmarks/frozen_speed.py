"""Time runs on a frozen ViT-B/32, cold and warm, against encoding every image in every epoch.

    python benchmarks/frozen_speed.py data=PACS domains=photo clients=2 preset=paper

The encoder has random weights, which take as long as trained ones. Encoding for every epoch would
take days on a CPU, so its time is that of a sample, after each run, scaled up. It counts
the encoder's float32 forward pass alone: no decoding, validation or head.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import open_clip
import torch
from safetensors.torch import save_file

import fedcausal_app
from fedcausal_app.common.hardware import using_threads
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings

_SAMPLE_SECONDS = 3


def write_random_clip(folder: Path, is_small: bool = False) -> str:
    folder.mkdir()
    config = {"model_cfg": open_clip.get_model_config("ViT-B-32-quickgelu")}
    for tower in ("vision_cfg", "text_cfg") * is_small:
        config["model_cfg"][tower] |= {"layers": 1, "width": 64}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    torch.manual_seed(0)  # so that the cache serves a second benchmark too
    weights = open_clip.create_model(f"local-dir:{folder}", load_weights=False).state_dict()
    save_file(weights, folder / "open_clip_model.safetensors")
    return f"open_clip:local-dir:{folder}"


@torch.no_grad()
def seconds_per_image(used: Settings) -> float:
    device = torch.device(used.device)
    encoder = build_backbone(used.backbone).eval().to(device)
    images = torch.rand(used.batch_size, 3, 224, 224, device=device)
    with using_threads(used.threads):
        encoder(images).cpu()
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < _SAMPLE_SECONDS:
            count += len(encoder(images).cpu())
    return (time.perf_counter() - started) / count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--methods", default="fedclip,caufed-clip,fedcausal")
    parser.add_argument("--backbone", help="another CLIP, for images of 224 px")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        backbone = arguments.backbone or write_random_clip(Path(scratch, "clip"))
        common = {"set": arguments.settings, "backbone": backbone, "engine": "inline"}
        common["report"] = False
        print("| | Encoding every epoch, s | Cold run, s | Ratio | Warm / cold |")
        print("|---|---|---|---|---|")
        for method in arguments.methods.split(","):
            os.environ["FEDCAUSAL_CACHE"] = str(Path(scratch, method, "cache"))
            seconds, per_image = [], []
            for state in ("cold", "warm"):
                started, out = time.perf_counter(), Path(scratch, method, state)
                run = fedcausal_app.run(**common, method=method, out=out, progress=False)
                seconds.append(time.perf_counter() - started)
                used = resolve({"config": out / "config.yaml"})
                per_image.append(seconds_per_image(used))

            sources = [site for site in run.result["sites"].values() if site["role"] == "source"]
            images = sum(sum(site["counts"]["train"].values()) for site in sources)
            plain = min(per_image) * images * run.result["rounds"] * (used.local_epochs or 1)
            cold, warm = seconds
            figures = f"{plain:.0f} | {cold:.0f} | {plain / cold:.0f} | {warm / cold:.2f}"
            print(f"| {method} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
