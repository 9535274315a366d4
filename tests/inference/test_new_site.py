"""`evaluate`, `calibrate` and `monitor` on real files."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pydicom.examples
import pytest
from PIL import Image, ImageOps
from support import CLASSES, call_main, contents, noise, write_domains

import fedcausal_app
from fedcausal_app import InputError


@pytest.fixture(scope="module")
def new_site(tmp_path_factory):
    """Digits in negative, which the trained model gets wrong, as `labelled` and `fresh`."""
    root = tmp_path_factory.mktemp("new site")
    for path in sorted(write_domains(root / "all", per_class=58).glob("*/*/*")):
        part = "fresh" if int(path.stem) % 2 else "labelled"
        if path.parts[-3] == "grey" or part == "fresh" or int(path.stem) % 8 == 0:
            out = root / part / path.parent.name / f"{path.parts[-3]}-{path.name}"
            out.parent.mkdir(parents=True, exist_ok=True)
            ImageOps.invert(ImageOps.autocontrast(Image.open(path).convert("L"))).save(out)
    return root


@pytest.fixture(scope="module")
def calibrated(trained, new_site):
    goals = {"positive": "Two", "sensitivity": 0.8, "coverage": 0.9}
    return fedcausal_app.calibrate(trained, new_site / "labelled", new_site / "model", **goals)


def test_calibrating_mends_a_new_site_and_leaves_the_old_model(trained, new_site, succeed):
    before = contents(trained)
    assert "refitted its head" in succeed(
        "calibrate", trained.folder, new_site / "labelled", "--out=new"
    )
    assert contents(trained) == before
    old, new = (fedcausal_app.evaluate(model, new_site / "fresh") for model in (trained, "new"))
    assert old["balanced_accuracy"] < 0.7 < 0.9 < new["balanced_accuracy"]
    assert "calibrated to one site" in Path("new/README.md").read_text()


def test_a_second_calibration_replaces_the_first(trained, calibrated, domains):
    again, once = (
        fedcausal_app.calibrate(model, domains / "blue", out)
        for model, out in ((calibrated, "again"), (trained, "once"))
    )
    assert contents(again) == contents(once)


def test_predict_evaluate_and_onnx_carry_the_threshold_and_the_sets(calibrated, new_site, succeed):
    rows = list(
        csv.DictReader(io.StringIO(succeed("predict", calibrated.folder, new_site / "fresh")))
    )
    truths = [Path(row["path"]).parent.name for row in rows]
    covered = [truth in row["set"].split("|") for truth, row in zip(truths, rows, strict=True)]
    found = json.loads(succeed("evaluate", calibrated.folder, new_site / "fresh", "--json"))
    assert found["sets"]["coverage"] == np.mean(covered) > 0.85
    assert found["classes"]["two"]["sensitivity"] > 0.8

    session = onnxruntime.InferenceSession(fedcausal_app.export(calibrated, "model.onnx"))
    images = np.stack([Image.open(row["path"]).convert("RGB") for row in rows])
    labels, sets = session.run(["label", "set"], {"images": images})
    # An image whose score is the very limit may fall on either side.
    assert np.mean(np.array(CLASSES)[labels] == [row["label"] for row in rows]) > 0.99
    joined = np.array(["|".join(np.array(CLASSES)[one]) for one in sets])
    assert np.mean(joined == [row["set"] for row in rows]) > 0.99


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--positive two --sensitivity 0.95",
            "needs 59 images of 'two', and there are 20. Label 39",
        ),
        ("--positive tow --sensitivity 0.5", "'two'"),
        ("--sensitivity 0.9", "together"),
        ("--coverage 90", "less than 1"),
        ("--out .", "exists"),
    ],
)
def test_a_calibration_that_cannot_be_had_writes_nothing(
    trained, domains, flags, message, capsys, monkeypatch
):
    Path("kept").touch()
    arguments = "calibrate", trained.folder, domains / "blue", "--out", "new", *flags.split()
    status, _, errors = call_main(capsys, monkeypatch, *arguments)
    assert (status, message in errors) == (2, True), errors
    assert [path.name for path in Path().iterdir()] == ["kept"]


def test_a_changed_threshold_is_noticed(calibrated):
    path = Path(shutil.copytree(calibrated, "model")) / "model.json"
    description = json.loads(path.read_text())
    description["site"]["threshold"] -= 1
    path.write_text(json.dumps(description))
    with pytest.raises(InputError, match="has been changed"):
        fedcausal_app.load("model")


def test_evaluate_counts_patients_where_there_are_groups(trained, domains, succeed):
    rows = [f"{p},{p.parent.name},{p.parent.name}{p.stem[0]}" for p in domains.glob("blue/*/*")]
    Path("labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    found = fedcausal_app.evaluate(trained, "labels.csv")
    assert (found["patients"], found["by_patient"]["two"]["count"]) == (6, 2)
    alone = fedcausal_app.evaluate(trained, domains / "blue")["classes"]["two"]
    assert found["classes"]["two"]["sensitivity"] == alone["sensitivity"]
    shown = succeed("evaluate", trained.folder, "labels.csv")
    assert all(text in shown for text in ("Sensitivity", "Specificity", "for each patient"))


def test_monitor_tells_the_known_site_from_another(trained, calibrated, new_site, domains, succeed):
    def drifts(model, folder):
        return json.loads(succeed("monitor", Path(model), folder, "--json"))["drift"]

    assert [drifts(calibrated, one) for one in (new_site / "fresh", domains / "grey")] == [0, 1]
    assert [drifts(trained, one) for one in (new_site / "fresh", domains / "grey")] == [1, 0]


def test_monitor_names_the_odd_image_and_counts_copies_once(calibrated, new_site):
    Image.fromarray(noise(0)).save("odd.png")
    Path("broken.png").write_text("no image")
    found = fedcausal_app.monitor(calibrated, [new_site / "fresh", "odd.png", "broken.png"])
    assert (found["most_drifted"][0]["path"], list(found["skipped"])) == ("odd.png", ["broken.png"])
    with pytest.raises(InputError, match="needs 10 different images or patients, and there are 1"):
        fedcausal_app.monitor(calibrated, ["odd.png"] * 4)


def write_scans(domains, folder, patient_of, shift=0):
    """Each digit as a deep DICOM file, and then turned, as a second view."""
    for number, path in enumerate(sorted(domains.glob("grey/*/*"))):
        pixels = np.asarray(Image.open(path).convert("L"), np.uint16) * 16 + shift
        for view, turned in enumerate([pixels, pixels.T.copy()]):
            file = pydicom.dcmread(pydicom.examples.get_path("ct"))
            file.set_pixel_data(turned, "MONOCHROME2", 16)
            file.PatientID = patient_of(number)
            (out := Path(folder, path.parent.name)).mkdir(parents=True, exist_ok=True)
            file.save_as(out / f"{number}-{view}.dcm")
    return folder


def test_a_patients_views_are_no_drift_but_another_scale_is(trained, domains):
    model = fedcausal_app.calibrate(trained, write_scans(domains, "own", "p{}".format), "model")
    same = fedcausal_app.monitor(model, "own")
    assert (same["drift"], same["tested"]) == (False, 60)
    assert fedcausal_app.monitor(model, write_scans(domains, "other", "p{}".format, 20000))["drift"]


def test_one_id_for_all_patients_is_ignored_and_a_models_window_is_kept(trained, domains, caplog):
    folder = write_scans(domains, "scans", lambda _: "S001")
    model = fedcausal_app.calibrate(
        fedcausal_app.load(trained, window="-2000,9000"), folder, "model"
    )
    assert model.reader.window == (-2000, 9000)
    assert fedcausal_app.monitor(model, folder)["tested"] == 60  # two files' names begin alike
    assert "one patient id" in caplog.text


def test_notebooks_get_tables_in_which_names_stay_text(trained, domains):
    shutil.copytree(domains / "blue", "<b>")
    shown = [trained, fedcausal_app.evaluate(trained, "<b>"), fedcausal_app.monitor(trained, "<b>")]
    pages = [one._repr_html_() for one in shown]
    assert all("<table>" in page and "<b>" not in page for page in pages)
    assert "&lt;b&gt;" in pages[-1]
