"""The default encoder's published weights, on real photographs."""

import json
from pathlib import Path

import matplotlib.cbook
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image
from support import command

from fedcausal_app.comparison.comparer import Comparison
from fedcausal_app.experiment.preview import SIGLIP_VIEW

METHODS = ["zero-shot", "fedclip", "promptfl", "faa-clip", "caufed-clip", "fedcausal"]


@pytest.mark.hub
def test_no_text_method_falls_to_chance(hub_environment):
    """Three photographs that come with installed packages, cropped in three ways at each site."""
    photographs = {
        "0": Image.fromarray(load_sample_image("china.jpg")),
        "1": Image.fromarray(load_sample_image("flower.jpg")),
        "2": Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")),
    }
    for label, photograph in photographs.items():
        for number in range(6):
            folder = Path("images", ["near", "far"][number % 2], label)
            folder.mkdir(parents=True, exist_ok=True)
            edge = 10 * number
            photograph.crop((edge, edge, 420, 420)).save(folder / f"{number}.png")
    Path("words.yaml").write_text("0: Chinese temple\n1: flower\n2: woman in uniform\n")
    pairs = "descriptions=words.yaml validation-share=0.34 fedcausal.weight=0 report=false"
    pairs += " tune=head interventions=recolour"  # choosing them would encode many views
    done = command(
        *("compare", "--methods", ",".join(METHODS), "--data", "images", "--target", "far"),
        *("--rounds", 1, "--engine", "inline", "--out", "out"),
        *(word for pair in pairs.split() for word in ("--set", pair)),
        env=hub_environment,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Encoding 18 images with hf:google/siglip-base-patch16-224 will take" in done.stdout
    scores = {one["method"]: one["accuracy"] for one in Comparison(Path("out")).records}
    assert scores == dict.fromkeys(METHODS, 1)
    seen = json.loads(next(Path("out").rglob("model.json")).read_text())["preprocessing"]
    for key in ("size", "crop", "squeeze", "interpolation"):
        assert seen[key] == getattr(SIGLIP_VIEW, key)
