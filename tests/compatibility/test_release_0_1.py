"""Release 0.1 itself, taken from git, stores runs. Today's code goes on with them."""

import json
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
import transformers
from support import ROOT, noise, save_image, weights_of, with_python_path

import fedcausal_app
from fedcausal_app.report.charts import Chart

COMMIT = "d60c215e3b33a95f013b3b419f64a2498cc0588b"


def write_odd_images(root):
    """Files of each kind that a later release reads, labels or splits in another way."""
    rows = ["path,label,hospital,site"]
    for site, label, number in product(("blue", "grey"), "xy", range(4)):
        folder, pixels = root / site / label, noise([ord(site[0]), ord(label), number], (32, 80))
        save_image(folder / f"{number}.png", pixels)
        save_image(folder / f"{number}_mask.png", pixels[:, ::-1])
        save_image(folder / f"{number} deep.png", pixels[..., 0].astype(np.uint16) * 8**number)
        save_image(folder / f"{number} bands.tif", np.dstack([pixels, pixels[..., 0] // 2]))
        tifffile.imwrite(folder / f"{number} colour.tif", pixels.astype(np.uint16) * 16)
        rows.append(f"{site}/{label}/{number}.png,{label},h{number % 2},{site}")
    for name in ("scan.dcm", "IM0001"):
        shutil.copy(Path(pydicom.__file__).parent / "data/test_files/CT_small.dcm", folder / name)
    (root / "metadata.csv").write_text("\n".join([*rows, "scan,y,h0,grey"]))
    return root


@pytest.fixture(scope="module")
def stored(domains, hf_clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    (folder / "source").mkdir()
    subprocess.run(["tar", "-x"], cwd=folder / "source", input=archive.stdout, check=True)
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
    )
    transformers.ViTModel(config).save_pretrained(folder / "swapping")
    processor = transformers.MobileViTImageProcessor(size=16, crop_size=16)
    processor.save_pretrained(folder / "swapping")
    script = Path(__file__).with_name("store_with_0_1.py")
    done = subprocess.run(
        [
            sys.executable,
            script,
            domains,
            hf_clip,
            folder / "swapping",
            write_odd_images(folder / "odd"),
        ],
        cwd=folder,
        env=with_python_path(folder / "source"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "clip without text",
        "clip that trains",
        "unswapped colours",
        "adapted",
        "odd folder",
        "odd table",
    ],
)
def test_a_run_predicts_and_resumes_as_it_would_have(stored, domains, name):
    run = Path(shutil.copytree(stored / name, "run"))
    expected = json.loads((run / "predictions.json").read_text())
    images = (stored / "odd" if "odd" in name else domains) / "blue"
    found = [one.probabilities for one in fedcausal_app.load(run).predict(images)]
    np.testing.assert_allclose(found, expected, atol=1e-5)

    extended = fedcausal_app.resume(run, rounds=2, progress=False)
    longer = json.loads((stored / f"{name}, longer" / "result.json").read_text())
    for key in ("final_weights_sha256", "selected_round", "backbone"):
        assert extended.result[key] == longer[key]
    assert "select-by: accuracy" in (run / "config.yaml").read_text()
    network = fedcausal_app.load(run).network
    assert network.get_weights().keys() >= weights_of(stored / name).keys()


def test_a_comparison_gets_a_report_and_goes_on_without_repeating_a_run(
    stored, domains, monkeypatch
):
    monkeypatch.setattr(Chart, "render", lambda chart: {"svg": b""})
    folder = Path(shutil.copytree(stored / "comparison", "comparison"))
    assert "95% interval" in fedcausal_app.write_report(folder).read_text()
    (result,) = folder.glob("runs/*/result.json")
    before = result.stat().st_mtime_ns
    settings = {"data": domains, "target": "blue", "engine": "inline", "profile": "cpu"}
    settings |= {"local_steps": 2, "lr_schedule": "constant", "backbone": "mlp", "rounds": 1}
    for methods in ("fedavg", "fedavg,local"):
        done = fedcausal_app.compare(**settings, methods=methods, out=folder, progress=False)
    assert (list(folder.glob("runs/fedavg*/result.json")), len(done.gains)) == ([result], 4)
    assert result.stat().st_mtime_ns == before
