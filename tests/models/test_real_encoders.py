"""The default encoders' published weights, on real photographs."""

import json
from pathlib import Path

import matplotlib.cbook
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image
from support import command

from fedcausal_app.comparison.comparer import Comparison
from fedcausal_app.experiment.preview import DEFAULT_VIEW

METHODS = ["zero-shot", "fedclip", "promptfl", "faa-clip", "caufed-clip", "fedcausal"]


@pytest.fixture(autouse=True)
def _photographs(_in_scratch_folder):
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


@pytest.mark.hub
def test_no_text_method_falls_to_chance(hub_environment):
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


@pytest.mark.hub
def test_a_run_that_names_only_its_data_reads_dinov2_as_inspect_shows_it(hub_environment):
    flags = "--data images --target far --engine inline --out out --set report=false"
    flags += " --set interventions=none --set device=cpu"
    done = command("run", *flags.split(), env=hub_environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "backbone=hf:facebook/dinov2-small: " in done.stdout
    assert json.loads(Path("out/result.json").read_text())["tests"]["far"]["accuracy"] == 1
    model = json.loads(Path("out/model/model.json").read_text())
    assert model["encoder"]["depths"] == [384] * 3
    for key in ("size", "crop", "squeeze", "interpolation"):
        assert model["preprocessing"][key] == getattr(DEFAULT_VIEW, key)
