"""`evaluate`, `calibrate` and `monitor` on real files."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pydicom.examples
import pytest
from PIL import Image, ImageOps
from support import CLASSES, call_main, contents, noise, save_image, write_domains

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.datasets.listing.partly_labelled import read_partly_labelled
from fedcausal_app.settings import Settings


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
    said = succeed("calibrate", trained.folder, new_site / "labelled", "--out=new")
    assert re.search(r"went from \d+% to \d+%: \+\d+ points, with a 95% interval of \+", said)
    assert contents(trained) == before
    old, new = (fedcausal_app.evaluate(model, new_site / "fresh") for model in (trained, "new"))
    assert old["balanced_accuracy"] < 0.7 < 0.9 < new["balanced_accuracy"]
    assert "calibrated to one site" in Path("new/README.md").read_text()


def flat_copy(folder, out):
    Path(out).mkdir(parents=True)
    for number, path in enumerate(sorted(folder.glob("*/*"))):
        shutil.copy(path, Path(out, f"{number}.png"))
    return sorted(folder.glob("*/*"))


def test_unlabelled_images_change_the_answers_only_with_shares(trained, new_site, succeed):
    flat_copy(new_site / "labelled", "flat")
    said = succeed("calibrate", trained.folder, "flat", "--out", "plain")
    assert "Its scores are not corrected" in said
    succeed(
        "calibrate", trained.folder, "flat", "--shares", "one=33%, Two=33,zero=34", "--out=told"
    )
    old, plain, told = (
        fedcausal_app.load(model).predict(new_site / "fresh")
        for model in (trained, "plain", "told")
    )
    assert [one.label for one in old] == [one.label for one in plain] != [one.label for one in told]
    assert np.mean([one.unfamiliar for one in plain]) < 0.2
    shares = np.mean([one.probabilities for one in told], axis=0)
    assert shares == pytest.approx([1 / 3] * 3, abs=0.12)
    assert fedcausal_app.load("told").predict(told[0].path)[0].confidence == pytest.approx(
        told[0].confidence, abs=1e-5
    )
    session = onnxruntime.InferenceSession(fedcausal_app.export("told", "model.onnx"))
    images = np.stack([Image.open(one.path).convert("RGB") for one in told])
    (probabilities,) = session.run(["probabilities"], {"images": images})
    np.testing.assert_allclose(probabilities, [one.probabilities for one in told], atol=1e-3)


@pytest.mark.parametrize("form", ["beside", "unlabelled", "blank rows", "picked"])
def test_the_rest_of_a_folder_counts_as_unlabelled(trained, new_site, form):
    originals = flat_copy(
        new_site / "labelled", "site/unlabelled" if form == "unlabelled" else "site"
    )
    files = sorted(Path("site").rglob("*.png"), key=lambda path: int(path.stem))
    labels = {files[n]: originals[n].parent.name for n in range(0, len(files), 5)}
    data = "labels.csv"
    if form == "blank rows":
        Path(data).write_text("path,label\n" + "".join(f"{p},{labels.get(p, '')}\n" for p in files))
    elif form == "picked":
        rows = "".join(f"{path},{label},site\n" for path, label in labels.items())
        Path(data).write_text(f"path,label,picked_from\n{rows}")
    else:
        data = "site"
        for path, label in labels.items():
            Path("site", label).mkdir(exist_ok=True)
            path.rename(Path("site", label, path.name))
    model = fedcausal_app.calibrate(trained, data, "model")
    summary = model.site.summary
    assert (summary.images, summary.unlabelled) == (len(labels), len(files) - len(labels))
    assert fedcausal_app.evaluate(model, new_site / "fresh")["balanced_accuracy"] > 0.85


def test_misspelt_classes_and_too_few_labels_are_not_taken_for_no_labels(trained, domains):
    for name in CLASSES:
        shutil.copytree(domains / "blue" / name, f"spanish/el {name}")
    with pytest.raises(InputError, match="none of the classes"):
        fedcausal_app.calibrate(trained, "spanish", "model")
    flat_copy(domains / "blue", "flat")
    Path("flat/two").mkdir()
    Path("flat/59.png").rename("flat/two/59.png")
    with pytest.raises(InputError, match="or none, and there are 1"):
        fedcausal_app.calibrate(trained, "flat", "model")


def test_a_calibration_is_not_replaced_with_none(calibrated, new_site):
    flat_copy(new_site / "fresh", "flat")
    with pytest.raises(InputError, match="calibration with none"):
        fedcausal_app.calibrate(calibrated, "flat", "model")


@pytest.mark.parametrize("folders", [range(30), range(3)])
def test_numbered_patients_are_not_taken_for_numbered_classes(folders):
    for number in folders:
        save_image(f"site/{number:03}/a.png")
    listed = read_partly_labelled(Path("site"), Settings.from_flat({}), ["0", "1", "2"], False)
    assert any(record.label for record in listed.records) == (len(folders) == 3)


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
            "needs 59 labelled images of 'two', and there are 20. Label 39",
        ),
        ("--positive tow --sensitivity 0.5", "'two'"),
        ("--sensitivity 0.9", "together"),
        ("--coverage 90", "less than 1"),
        ("--out .", "exists"),
        ("--shares one=0.5,two=0.5", "lacks zero"),
        ("--shares one=0.5,two=0.5,zero=0.5", "add up to 1.5"),
        ("--shares one=0.5,tow=0.5", "'two'"),
        ("--shares 0.9,0.1", "Give each class once"),
        ("--shares one=0.5,one=0.2,two=0.2,zero=0.1", "Give each class once"),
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


def test_subgroups_have_their_own_scores_and_small_ones_are_hidden(trained, new_site, succeed):
    paths = sorted(new_site.glob("fresh/*/*"))
    scanners = ["rare" if n < 3 else "<b>" if n % 2 else "Acme" for n in range(len(paths))]
    ages = [">89" if n % 9 == 8 else 20 + n % 61 for n in range(len(paths))]
    rows = [f"{p},{p.parent.name},{scanners[n]},{ages[n]}" for n, p in enumerate(paths)]
    Path("all.csv").write_text("\n".join(["path,label,scanner,age", *rows]))
    Path("acme.csv").write_text("\n".join(["path,label,a,b", *(r for r in rows if "Acme" in r)]))
    flags = "--by", "scanner", "--by", "Age", "--set", "group-pattern=none"
    by = json.loads(succeed("evaluate", trained.folder, "all.csv", *flags, "--json"))["by"]
    alone = fedcausal_app.evaluate(trained, "acme.csv", group_pattern="none")
    for key in ("count", "accuracy", "balanced_accuracy_interval"):
        assert by["scanner"]["Acme"][key] == pytest.approx(alone[key])
    assert by["scanner"]["rare"] == {"hidden": True}
    assert list(by["Age"])[:2] == ["20 to under 30", "30 to under 40"]
    assert by["Age"][">89"]["count"] == ages.count(">89")
    assert re.search(r"rare[ -]+too few", succeed("evaluate", trained.folder, "all.csv", *flags))
    with pytest.raises(InputError, match="'scanner'"):
        fedcausal_app.evaluate(trained, "all.csv", by="scaner")
    with pytest.raises(InputError, match="Folders have no column"):
        fedcausal_app.evaluate(trained, new_site / "fresh", by="scanner")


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
