"""Several images for a case, from the files to the served model."""

import csv
import io
import shutil
from pathlib import Path

import h5py
import nibabel
import numpy as np
import onnxruntime
import pydicom
import pytest
import tifffile
import torch
from browser import browsing
from fastapi.testclient import TestClient
from PIL import Image
from pydicom.data import get_testdata_file
from served import serving
from support import QUICK, SITES, Profiled, final_hash, run_on_grid, weights_of

import fedcausal_app
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import read_collection
from fedcausal_app.datasets.cache.case_features import CaseFeatures, cached_case
from fedcausal_app.datasets.images.case_images import CaseImages
from fedcausal_app.datasets.images.reader import Reader, UnreadableImageError
from fedcausal_app.datasets.records import Case
from fedcausal_app.errors import InputError
from fedcausal_app.inference.serving.routes import create_app
from fedcausal_app.methods import registry
from fedcausal_app.models.attention import CaseBackbone
from fedcausal_app.models.frozen import describe_encoder
from fedcausal_app.planning.resolve import given_settings

CLASSES = ["ill", "well"]
RUN = QUICK | {"layout": "site/class/case", "target": "blue", "backbone": "mlp", "image_size": 8}
RUN |= {"rounds": 12, "local_steps": 4}


def field(rng, is_ill):
    pixels = rng.integers(0, 256, (16, 16, 3), np.uint8)
    pixels[4:12, 4:12] = (255, 0, 0) if is_ill else pixels[4:12, 4:12]
    return Image.fromarray(pixels)


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    """Cases of 3 to 12 images of noise. In an ill one, `3.png` has a red square."""
    root, rng = tmp_path_factory.mktemp("bags") / "bags", np.random.default_rng(0)
    for site in SITES:
        for number in range(40):
            folder = root / site / CLASSES[number % 2] / f"{site[0]}{number}"
            folder.mkdir(parents=True)
            for place in range(1, rng.integers(4, 14)):
                field(rng, place == 3 and number % 2 == 0).save(folder / f"{place}.png")
    return root


@pytest.fixture(scope="module")
def run(bags, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "run"
    return fedcausal_app.run(**RUN | {"report": True}, data=bags, out=out)


def cases_in(data, **settings):
    records = read_collection(given_settings({"data": data} | settings)).records
    return sorted((r.label, [file.name for file in r.image.files]) for r in records)


def images_of(path, size=8, **reader):
    case = CaseImages(Case(str(path), (Path(path),)), Reader(**reader), None)
    names = [part.name.removeprefix(f"{path} ") for part in case.reader.parts(case.case)]
    return dict(zip(names, np.concatenate([*case.batches(Preprocessing(size), 5)]), strict=True))


def write_slide(path, spot=(1, 2), microns=0.25):
    """Glass with a pink block of 3 by 2 tiles at 0.5 microns a pixel. One tile has a blue spot."""
    pixels = np.full((1792, 2688, 3), 242, np.uint8)
    pixels[448:1344, 448:1792] = (220, 130, 190)
    if spot:
        pixels[448 * spot[0] :, 448 * spot[1] :][100:350, 100:350] = (20, 20, 200)
    with tifffile.TiffWriter(path) as file:
        for step in (1, 4):
            scale = {"resolution": (1e4 / microns / step,) * 2, "resolutionunit": "CENTIMETER"}
            level = {"tile": (256, 256), "compression": "zlib", "subfiletype": int(step > 1)}
            file.write(pixels[::step, ::step], **level, **(scale if microns < 9 else {}))


def write_features(path, rng, is_ill, encoder="uni_v1"):
    features = rng.normal(1, 1, (rng.integers(5, 40), 16)).astype(np.float32)
    features[2, :4] += 6 * is_ill
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features).attrs["encoder"] = encoder
        file["coords"] = 256 * np.stack(np.divmod(np.arange(len(features)), 6), axis=1)


# Which files make a case


def test_a_case_is_a_folder_a_column_or_a_row(bags):
    site = bags / "blue"
    expected = cases_in(site, layout="class/case")
    assert len(expected) == 40
    files = sorted(site.rglob("*.png"))
    lines = [f"{file},{file.parts[-3]},{file.parent.name}" for file in files]
    Path("images.csv").write_text("\n".join(["path,label,visit", *lines[::-1]]))
    assert cases_in("images.csv", columns={"case": "visit"}) == expected
    lines = {f"{file.parent.name},{file.parts[-3]}" for file in files}
    Path("cases.csv").write_text("\n".join(["id,label", *lines]))
    assert cases_in("cases.csv", images=site, task="cases") == expected
    assert cases_in("cases.csv", images=site, columns={"case": "id"}) == expected

    Path("images.csv").write_text(f"path,label,case\n{files[0]},ill,1\n{files[1]},well,1")
    with pytest.raises(InputError, match="The images of a case have different labels"):
        cases_in("images.csv", columns={"case": "case"})


@pytest.mark.parametrize("setting", [{"layout": "class/case"}, {"columns": {"case": "series"}}])
def test_loose_dicom_files_are_joined_by_their_series(setting):
    for number in range(8):
        file = pydicom.dcmread(get_testdata_file("CT_small.dcm"))
        file.SeriesInstanceUID = f"1.2.3.{number // 2}"
        file.ImageType = ["LOCALIZER"] if number == 7 else file.ImageType
        Path(f"scans/{CLASSES[number // 4]}").mkdir(parents=True, exist_ok=True)
        file.save_as(f"scans/{CLASSES[number // 4]}/{number}.dcm")
    pairs = [(CLASSES[n // 4], [f"{n}.dcm", f"{n + 1}.dcm"]) for n in range(0, 8, 2)]
    assert cases_in("scans", **setting) == pairs
    last = read_collection(given_settings({"data": "scans"} | setting)).records[-1].image
    assert [part.name for part in Reader().parts(last)] == ["6.dcm"]
    assert "1.2.3" not in last.name


def test_a_patients_mask_and_report_are_no_part_of_the_case():
    for folder in ("data/ill/p1", "data/well/p2"):
        Path(folder).mkdir(parents=True)
        for kind in ("t1", "flair", "seg"):
            volume = nibabel.Nifti1Image(np.arange(64.0).reshape(4, 4, 4), np.eye(4))
            volume.to_filename(f"{folder}/x_{kind}.nii.gz")
    assert cases_in("data", layout="class/case")[0] == ("ill", ["x_flair.nii.gz", "x_t1.nii.gz"])
    files = tuple(Path(get_testdata_file(name)) for name in ("CT_small.dcm", "test-SR.dcm"))
    assert [part.name for part in Reader().parts(Case("p", files))] == ["CT_small.dcm"]


def test_every_kind_of_dicom_image_is_part_of_its_case():
    file = pydicom.dcmread(get_testdata_file("CT_small.dcm"))
    kinds = [uid for uid in vars(pydicom.uid).values() if isinstance(uid, pydicom.uid.UID)]
    kinds = [uid for uid in kinds if "Image Storage" in uid.name]
    assert len(kinds) > 40
    for file.SOPClassUID in kinds:
        file.save_as("one.dcm")
        assert len([*Reader().parts(Case("p", (Path("one.dcm"),)))]) == 1, file.SOPClassUID.name


@pytest.mark.parametrize("by", ["folders", "table"])
def test_a_model_makes_cases_of_new_files_as_its_run_did(by, bags):
    rows = [["path", "label", "site", "case"]]
    for file in bags.rglob("*.png"):
        site, label, case, name = file.parts[-4:]
        inner = f"{case}/{int(file.stem) % 2}/{name}" if by == "folders" else f"{case}-{name}"
        rows.append([f"data/{site}/{label}/{inner}", label, site, case])
        Path(rows[-1][0]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, rows[-1][0])
    Path("all.csv").write_text("\n".join(map(",".join, rows)))
    data = {"data": "all.csv", "layout": None, "columns": {"case": "case"}, "rounds": 1}
    model = fedcausal_app.load(fedcausal_app.run(**RUN | data))
    if by == "table":
        assert len(model.predict("all.csv")) == 120
        with pytest.raises(InputError, match="column 'case'"):
            model.predict("data/blue")
        return
    assert len(model.predict("data/blue/ill/b0")) == 1
    assert model.evaluate("data/blue")["count"] == 40
    # Halves of the cases that trained are no new ones.
    assert fedcausal_app.load(model, case_depth=0).evaluate("data/grey")["count"] == 2 * 8
    shares = {"shares": {"ill": 0.5, "well": 0.5}, "layout": "case"}
    assert "20 unlabelled" in str(
        fedcausal_app.calibrate(model, "data/blue/ill", out="copy", **shares).sentences()
    )


def test_a_few_volumes_among_images_make_no_cases(domains):
    shutil.copytree(domains / "blue", "data")
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 4, 4)), np.eye(4)), "data/one/scan.nii.gz")
    summary = fedcausal_app.inspect("data")
    assert (summary["task"], summary["skipped"]) == ("single-label", [])


# The images in one file


@pytest.mark.parametrize("codes", ["RAS", "LPS", "ASL"])
def test_a_volume_gives_the_same_slices_however_it_is_stored(codes):
    voxels = np.zeros((16, 16, 5), np.float32)
    voxels[:, :, 1:] = 100
    voxels[10:, 10:, 2] = 900  # the patient's right, in front
    image = nibabel.Nifti1Image(voxels, np.diag([1, 1, 4, 1]))
    turn = nibabel.orientations.ornt_transform(
        *map(nibabel.orientations.axcodes2ornt, ("RAS", codes))
    )
    nibabel.save(image.as_reoriented(turn), "scan.nii.gz")
    slices = images_of("scan.nii.gz")
    assert list(slices) == ["slice 3"]  # the rest are blank
    assert slices["slice 3"][0, 0, 0] == 255 > 40 > slices["slice 3"][0, 7, 7]


def test_ct_keeps_its_units_and_a_window_overrides_them():
    voxels = np.full((16, 16, 2), -1000, np.int16)
    voxels[:8] = 0
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), "ct.nii")
    assert images_of("ct.nii")["slice 1"][0, 0, [0, 7]].tolist() == [0, 128]
    assert images_of("ct.nii", window=(-100, 0))["slice 1"][0, 0, 7] == 255


def test_stacks_and_clips_give_every_frame():
    tifffile.imwrite(
        "stack.tif", np.arange(5, dtype=np.uint8)[:, None, None] * np.ones((9, 9), np.uint8)
    )
    assert [int(page.max()) for page in images_of("stack.tif").values()] == [0, 1, 2, 3, 4]
    shutil.copy(get_testdata_file("examples_ybr_color.dcm"), "clip.dcm")
    frames = images_of("clip.dcm", 64)
    assert list(frames) == [f"frame {number}" for number in range(1, 31)]
    assert len({frame.tobytes() for frame in frames.values()}) > 20


def test_a_slide_gives_tiles_of_its_tissue_at_the_stated_resolution():
    write_slide("slide.tif")
    tiles = images_of("slide.tif", 16)
    assert list(tiles) == [f"x={x} y={y}" for y in (448, 896) for x in (448, 896, 1344)]
    assert [name for name, tile in tiles.items() if tile[0].min() < 50] == ["x=896 y=448"]
    assert len(images_of("slide.tif", microns_per_pixel=0.25)) == 24
    write_slide("bare.tif", microns=99)
    with pytest.raises(UnreadableImageError, match="states no resolution: microns-per-pixel=0"):
        images_of("bare.tif")
    assert len(images_of("bare.tif", microns_per_pixel=0)) == 24


def test_a_feature_file_that_points_into_another_is_refused():
    write_features("other.h5", np.random.default_rng(0), False)
    with h5py.File("link.h5", "w") as file:
        file["features"] = h5py.ExternalLink("other.h5", "features")
    with pytest.raises(UnreadableImageError, match="without `features`"):
        images_of("link.h5")


def test_a_killed_encoding_goes_on_and_a_damaged_one_starts_again(cold_cache):
    rows, starts = np.arange(60, dtype=np.float32).reshape(20, 3), []

    def encode_from(start, stop=20):
        starts.append(start)
        yield from (rows[n : n + 4] for n in range(start, stop, 4))
        assert stop == 20

    with pytest.raises(AssertionError):
        cached_case("recipe", 3, 4, lambda start: encode_from(start, stop=16))
    for damage in (False, True, False):
        path = cached_case("recipe", 3, 4, encode_from)
        assert np.array_equal(CaseFeatures([path], 3)[np.array([0])][0], rows)
        if damage:
            path.write_bytes(bytes(240))
    assert starts == [0, 12, 0]


# The model


def test_attention_starts_as_the_mean_and_ignores_the_batch():
    backbone = CaseBackbone(describe_encoder("features/x/5", None, False))
    cases = [torch.randn(3, 5), torch.randn(5000, 5)]
    batch = torch.nn.utils.rnn.pad_sequence(cases, batch_first=True)
    assert torch.allclose(backbone(batch), torch.stack([c.mean(0) for c in cases]), atol=1e-5)
    torch.nn.init.normal_(backbone.score.weight)
    with torch.no_grad():
        for case, together in zip(cases, backbone(batch), strict=True):
            unit = case / case.square().mean(dim=1, keepdim=True).sqrt()
            value, gate = (unit @ backbone.gates.weight.T + backbone.gates.bias).chunk(2, dim=1)
            weights = ((value.tanh() * gate.sigmoid()) @ backbone.score.weight[0]).softmax(dim=0)
            assert torch.allclose(together, weights @ case, atol=1e-4)
            assert torch.allclose(backbone(case[None])[0], together, atol=1e-4)


def test_one_image_among_many_decides(run, bags, succeed):
    test = run.result["tests"]["blue"]
    mean = fedcausal_app.run(**RUN | {"rounds": 0}, data=bags).result["tests"]["blue"]
    assert (run.result["task"], test["count"]) == ("cases", 40)
    assert test["auc"] > max(mean["auc"], 0.97)
    assert run.result["sites"]["grey"]["counts"]["train"] == {"ill": 16, "well": 16}
    assert "of 40 cases right" in (run.folder / "report.html").read_text()

    text = succeed("predict", run.folder, bags / "blue" / "ill", "--heat-maps", "maps")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["path"] for row in rows] == sorted(map(str, (bags / "blue" / "ill").iterdir()))
    assert all(int(row["images"]) == len([*Path(row["path"]).iterdir()]) for row in rows)
    assert np.mean([row["decisive"].startswith("3.png|") for row in rows]) > 0.9
    assert all(Image.open(row["heat_map"]).width >= 256 for row in rows)

    scores = fedcausal_app.evaluate(run, bags / "blue", html="errors.html")
    for key in ("count", "accuracy", "auc", "loss"):
        assert scores[key] == pytest.approx(test[key], abs=1e-4)
    assert fedcausal_app.evaluate(run, bags / "grey")["count"] == 8  # the rest trained
    assert "40 cases" in fedcausal_app.write_report(run, images=bags / "blue").read_text()


def test_a_case_with_a_damaged_file_gets_no_answer(run, bags):
    shutil.copytree(bags / "blue" / "ill" / "b0", "case")
    Path("case/3.png").write_bytes(b"damaged")
    (result,) = fedcausal_app.load(run).predict("case")
    assert (result.label, result.error) == (None, "a file of it: not in a known image format")


def test_shared_images_make_copies_only_if_they_are_most_of_a_case(bags):
    shutil.copytree(bags, "data")
    for folder in Path("data").glob("*/*/*"):
        Image.new("RGB", (16, 16)).save(folder / "blank.png")
    shutil.copytree("data/grey/ill/g0", "data/blue/ill/again")
    Path("data/blue/ill/again/1.png").unlink()
    result = fedcausal_app.run(**RUN | {"rounds": 0}, data="data").result
    assert result["tests"]["blue"]["count"] == 40
    assert "accuracy_with_copies" in result["tests"]["blue"]


def test_serve_and_onnx_give_one_answer_for_a_case(run, bags):
    model, files = fedcausal_app.load(run), sorted((bags / "blue" / "ill" / "b0").iterdir())
    (expected,) = model.predict(files)
    pixels = np.stack([Image.open(file) for file in files])
    assert model.predict(pixels)[0].probabilities == pytest.approx(expected.probabilities, abs=1e-5)

    with TestClient(create_app(model), "http://localhost") as client:
        form = [("files", (f"../{file.name}", file.read_bytes())) for file in files]
        answer = client.post("/predict", files=form).json()
        tensor = {"name": "images", "datatype": "UINT8", "shape": pixels.shape}
        body = {"inputs": [tensor | {"data": pixels.ravel().tolist()}]}
        outputs = {
            o["name"]: o for o in client.post("/v2/models/m/infer", json=body).json()["outputs"]
        }
        assert client.post("/predict", content=b"nothing").status_code == 400
    assert (answer["label"], answer["images"]) == ("ill", len(files))
    assert answer["decisive"][0][0].endswith("3.png")
    assert answer["confidence"] == pytest.approx(expected.confidence, abs=1e-5)
    assert outputs["attention"]["shape"] == [1, len(files)]

    session = onnxruntime.InferenceSession(fedcausal_app.export(run, "model.onnx"))
    probabilities, attention = session.run(["probabilities", "attention"], {"images": pixels})
    assert probabilities[0] == pytest.approx(expected.probabilities, abs=1e-3)
    assert attention == pytest.approx(expected.attention.weights, abs=1e-3)


def test_the_page_takes_several_files_as_one_case(run, bags):
    with serving("serve", str(run.folder), "--port", "0") as address, browsing(360) as page:
        page.goto(f"http://{address}")
        page.get_by_text("are one case").wait_for()
        page.set_input_files("#file", [*(bags / "blue" / "ill" / "b0").iterdir()])
        page.wait_for_selector("article table", state="attached")
        assert page.locator("article").count() == 1
        assert "these count most: 3.png" in page.text_content("article")


def test_calibrate_and_monitor_count_cases(run, bags):
    model = fedcausal_app.calibrate(run, bags / "blue", "site", positive="ill", sensitivity=0.8)
    assert model.site.summary.images == 40
    assert model.evaluate(bags / "blue")["classes"]["ill"]["sensitivity"] >= 0.8
    assert fedcausal_app.monitor("site", bags / "blue")["images"] == 40
    for folder in (bags / "blue").glob("*/*"):
        shutil.copytree(folder, Path("new", folder.name))
    model = fedcausal_app.calibrate(run, "new", "by shares", shares="ill=0.5,well=0.5")
    assert model.site.summary.unlabelled == 40


def test_privacy_modes_and_resuming(run, bags):
    secure = fedcausal_app.run(**RUN | {"rounds": 2}, data=bags, secure_aggregation=True)
    short = fedcausal_app.run(**RUN | {"rounds": 2}, data=bags, out="short")
    for name, array in weights_of(short).items():
        assert weights_of(secure)[name] == pytest.approx(array, abs=1e-3)
    constant = RUN | {"lr_schedule": "constant", "validate_every": 2}
    whole = fedcausal_app.run(**constant | {"rounds": 4}, data=bags)
    fedcausal_app.run(**constant | {"rounds": 2}, data=bags, out="half")
    assert final_hash(fedcausal_app.resume("half", rounds=4, progress=False)) == final_hash(whole)
    private = fedcausal_app.run(**RUN | {"rounds": 2}, data=bags, dp={"epsilon": 500})
    assert private.result["privacy"]["unit"] == "case"
    assert not weights_of(private)["backbone.score.weight"].any()


def test_deployed_sites_tell_the_server_that_they_have_cases(bags):
    grid = Profiled(bags, **{name: {"layout": "class/case", "classes": CLASSES} for name in SITES})
    settings = {key: value for key, value in RUN.items() if key != "layout"}
    result = run_on_grid(grid, **settings, data="at-sites", classes=CLASSES)[0].result
    assert (result["task"], result["secure_aggregation"]) == ("cases", True)
    assert result["tests"]["blue"]["auc"] > 0.95
    grid.sites[1]._held[1].score_model()
    assert "8 cases" in next(Path("state-grey").glob("models/*/report.html")).read_text()


@pytest.mark.parametrize("method", [*registry.METHODS, "local", "pooled"])
def test_a_method_learns_cases_or_refuses_before_it_starts(method, bags):
    able = ("fedcausal", "fedavg", "fedprox", "scaffold", "moon", "fedsam", "feddg-ga", "fedomg")
    if method in (*able, "local", "pooled"):
        run = fedcausal_app.run(**RUN | {"rounds": 8}, method=method, data=bags)
        assert run.result["tests"]["blue"]["auc"] > 0.7
    else:
        with pytest.raises(InputError, match=f"{method} cannot do task=cases"):
            fedcausal_app.run(**RUN, method=method, data=bags)


def test_settings_that_need_pixels_in_training_are_refused(bags):
    for key, value in {"frozen": False, "interventions": "stain", "average_views": 2}.items():
        with pytest.raises(InputError, match=f"This '{key.replace('_', '-')}' does not go with"):
            fedcausal_app.run(**RUN, **{key: value}, data=bags)


def test_feature_files_need_no_setting_and_no_encoder(succeed):
    rng, rows = np.random.default_rng(0), ["slide_id,hospital,x,y"]
    for number in range(180):
        write_features(f"slides/s{number}.h5", rng, number % 2)
        rows.append(f"s{number},{SITES[number % 3]},{number % 2},{1 - number % 2}")
    Path("labels.csv").write_text("\n".join(rows))
    settings = QUICK | {"rounds": 12, "data": "labels.csv", "target": "blue", "backbone": "mlp"}
    result = fedcausal_app.run(**settings, finding="all", out="run").result
    assert (result["task"], result["backbone"]) == ("multi-label-cases", "features/uni_v1/16")
    assert result["tests"]["blue"]["auc"] > 0.95
    assert fedcausal_app.resume("run", rounds=13, progress=False).result["rounds"] == 13

    text = succeed("predict", "run", "slides/s1.h5", "--heat-maps", "maps")
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["label"], row["decisive"].split("|")[0]) == ("x", "s1.h5 x=0 y=512")
    session = onnxruntime.InferenceSession(fedcausal_app.export("run", "model.onnx"))
    with h5py.File("slides/s1.h5") as file:
        exported = session.run(["probabilities"], {"images": file["features"][:]})[0]
    assert exported[0, 0] == pytest.approx(float(row["x"]), abs=1e-4)

    write_features("slides/s0.h5", rng, False, encoder="conch")
    assert "features/conch/16" in fedcausal_app.load("run").predict("slides/s0.h5")[0].error
    with pytest.raises(InputError, match="several kinds: features/conch/16, features/uni_v1/16"):
        fedcausal_app.run(**settings, finding="all")


def test_a_heat_map_marks_the_tile_that_decides(succeed):
    for number in range(16):
        Path(f"slides/{CLASSES[number % 2]}").mkdir(parents=True, exist_ok=True)
        spot = None if number % 2 else (1 + number // 2 % 2, 1 + number % 3)
        write_slide(f"slides/{CLASSES[number % 2]}/{number}.svs", spot, 0.25 + number / 1e5)
    settings = {key: RUN[key] for key in RUN.keys() - {"layout", "target"}}
    assert fedcausal_app.run(**settings, data="slides", out="run").result["task"] == "cases"
    write_slide("new.svs", spot=(2, 3))
    text = succeed("predict", "run", "new.svs", "--heat-maps", "maps")
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["label"], row["images"]) == ("ill", "6")
    assert row["decisive"].startswith("new.svs x=1344 y=896|")
    blue = np.asarray(Image.open(row["heat_map"]))[4::128, 4::128, 2]  # at each tile's corner
    assert np.unravel_index(blue.argmin(), blue.shape) == (2, 3)
