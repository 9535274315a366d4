"""All that needs a GPU, as one table. It downloads nothing: its encoders have random weights.

    python benchmarks/gpu.py [--rehearse]

`--rehearse` goes through the same steps with tiny networks, on any device.
"""

import io
import re
import runpy
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import fedcausal_app  # noqa: F401  # before torch, which reads a variable that it sets

# isort: split
import numpy as np
import torch
import transformers
from frozen_speed import write_random_clip
from PIL import Image
from timing import seconds_in_turns

from fedcausal_app.clients.encoding import SiteEncoder
from fedcausal_app.common.hardware import DTYPES, choose_device, choose_precision
from fedcausal_app.models.frozen import describe_encoder
from fedcausal_app.models.views import Views

ROOT = Path(__file__).parents[1]
# Those with tests for a GPU that need neither Ray nor a client library.
TESTS = ["methods/test_tuning", "methods/test_every_method", "models/test_interventions"]
TESTS += ["clients/test_deployed", "clients/test_hardware"]


def run_tests(is_small: bool) -> tuple[str, bool]:
    files = [f"tests/{name}.py" for name in (TESTS[2:3] if is_small else TESTS)]
    workers = ["--numprocesses", "0" if is_small else "4"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *workers, *files]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    return done.stdout.strip().splitlines()[-1].strip("= "), not done.returncode


def write_random_dinov2(folder: Path, is_small: bool) -> str:
    """DINOv2-base, the default on a GPU."""
    tiny = {"hidden_size": 48, "num_hidden_layers": 2} if is_small else {}
    transformers.Dinov2Model(transformers.Dinov2Config.from_dict(tiny)).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    return f"hf:local-dir:{folder}"


def share_of_matrix_rate(backbone: str, device: torch.device, is_small: bool) -> float:
    """The encoder's arithmetic in a second, from bytes to features, over a large product's."""
    encoder = describe_encoder(backbone, 224, True, depths=True)
    precision, (count, side) = (
        choose_precision("auto", device),
        (4, 256) if is_small else (256, 8192),
    )
    site, views = SiteEncoder(encoder, Views(), device, precision), Views()
    pixels = np.random.default_rng(0).integers(0, 256, (count, 3, 224, 224), np.uint8)
    matrix = torch.randn(side, side, device=device, dtype=DTYPES[precision])
    ways = {
        "encoder": lambda: site._run(pixels, 0, views, count),
        "products": lambda: [matrix @ matrix for _ in range(8)][-1][0, 0].item(),
    }
    seconds = seconds_in_turns(ways, 5)
    return count * encoder.flops / seconds["encoder"] / (8 * 2 * side**3 / seconds["products"])


def write_images(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"class{number % 4}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((224, 224)).save(path)
    return folder


def figure_of(script: str, pattern: str, *arguments: str) -> str:
    """Run another benchmark, and pick one figure from what it prints."""
    sys.argv = [script, *arguments]
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "benchmarks" / script), run_name="__main__")
    return str(re.findall(pattern, output.getvalue())[-1])


def main(is_small: bool) -> bool:
    device = choose_device("auto" if is_small else "cuda")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"| {name}, PyTorch {torch.__version__} | |\n|---|---|", flush=True)
    summary, have_passed = run_tests(is_small)
    print(f"| Tests | {summary} |", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        dinov2 = write_random_dinov2(Path(scratch, "dinov2"), is_small)
        share = share_of_matrix_rate(dinov2, device, is_small)
        print(f"| The encoder's share of the matrix rate | {share:.0%} |", flush=True)
        size = f"image-size={28 if is_small else 224}"
        ratio = figure_of("lora_step.py", r"Ratio: (\S+)", f"backbone={dinov2}", size)
        print(f"| A LoRA step against peft | {ratio} times |", flush=True)
        data = write_images(Path(scratch, "images"), 80 if is_small else 1000)
        clip = write_random_clip(Path(scratch, "clip"), is_small)
        settings = [f"data={data}", "clients=2", "preset=paper", *["rounds=1"] * is_small]
        row, options = (
            r"fedclip \| \S+ \| \S+ \| (\S+)",
            ["--methods=fedclip", f"--backbone={clip}"],
        )
        ratio = figure_of("frozen_speed.py", row, *settings, *options)
        print(f"| `fedclip` against encoding in every epoch | {ratio} times |")
    return have_passed


if __name__ == "__main__":
    sys.exit(not main("--rehearse" in sys.argv))
