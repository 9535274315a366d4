"""The CPU time of short commands, against that of `import torch`.

    python benchmarks/starts.py IMAGES

IMAGES is a folder of `<class>/<image>`, on which a ResNet-18 takes one step.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

FEDCAUSAL = [sys.executable, "-m", "fedcausal_app"]
RUN = [*FEDCAUSAL, "run", "--engine=inline", "--rounds=1", "--set=report=false"]
RESNET = ["--method=fedavg", "--backbone=timm:resnet18.a1_in1k", "--image-size=64"]


def cpu_seconds(command: list[str]) -> float:
    before = sum(os.times()[2:4])
    subprocess.run(command, check=True, capture_output=True)
    return sum(os.times()[2:4]) - before


if __name__ == "__main__":
    image = next(Path(sys.argv[1]).glob("*/*"))
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        cpu_seconds([*RUN, *RESNET, "--data", sys.argv[1], "--set=local-steps=1", "--out", model])
        turns = [
            [
                cpu_seconds([sys.executable, "-c", "import torch"]),
                cpu_seconds([*FEDCAUSAL, "predict", model, str(image)]),
                cpu_seconds([*RUN, f"--out={scratch}/{turn}"]),
            ]
            for turn in range(5)
        ]
    for place, name in enumerate(["One predict", "A tiny run"], 1):
        print(f"{name}: {median(turn[place] / turn[0] for turn in turns):.2f} times")
