"""DICOM, on the sample files that come with pydicom, and HEIC."""

import json
import logging
from pathlib import Path

import numpy as np
import pillow_heif
import pydicom
import pytest
from PIL import Image
from support import FOLDER_RUN, save_image

import fedcausal_app
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data
from fedcausal_app.datasets.images.reader import Reader, UnreadableImageError
from fedcausal_app.planning.resolve import resolve

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def shown(path, window=None):
    return np.asarray(Reader(window=window).open(SAMPLES / path)).astype(int)


def changed(name, path="changed", pixels=None, **tags):
    file = pydicom.dcmread(SAMPLES / name)
    if pixels is not None:
        file.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    for tag, value in tags.items():
        setattr(file, tag, value)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path)
    return Path(path).absolute()


@pytest.mark.parametrize(
    ("plain", "others", "tolerance"),
    [
        ("MR_small", "RLE bigendian implicit jp2klossless jpeg_ls_lossless padded", 0),
        ("SC_rgb", "jpeg_gdcm rle_16bit rle_2frame gdcm_KY jls_lossy_line jpeg_dcmtk", 3),
    ],
)
def test_every_compression_gives_the_same_picture(plain, others, tolerance):
    expected = shown("MR_small.dcm" if plain == "MR_small" else "SC_rgb_rle.dcm")
    for name in others.split():
        assert np.abs(shown(f"{plain}_{name}.dcm") - expected).mean() <= tolerance, name


def test_the_rescale_the_window_and_monochrome1():
    units = pydicom.dcmread(SAMPLES / "CT_small.dcm").pixel_array - 1024.0
    expected = np.clip((units + 160) / 400, 0, 1)[..., None] * 255
    windowed = changed("CT_small.dcm", Modality="MR", WindowCenter=[40, 900], WindowWidth=[400, 10])
    assert np.abs(shown(windowed) - expected).max() < 1.5
    other = changed("CT_small.dcm", WindowCenter=0, WindowWidth=2)
    assert np.abs(shown(other, (-160, 240)) - expected).max() <= 0.51
    negative = changed("CT_small.dcm", PhotometricInterpretation="MONOCHROME1", WindowWidth=0)
    assert np.abs(255 - shown(negative, (-160, 240)) - expected).max() <= 0.51


def test_ultrasound_in_colour_with_a_palette_and_as_a_loop():
    file = pydicom.dcmread(SAMPLES / "examples_palette.dcm")
    blue = np.frombuffer(file.BluePaletteColorLookupTableData, "<u2")[file.pixel_array] >> 8
    assert np.array_equal(shown("examples_palette.dcm")[..., 2], blue)
    loop = pydicom.dcmread(SAMPLES / "examples_ybr_color.dcm").pixel_array
    assert np.array_equal(shown("examples_ybr_color.dcm"), loop[14])
    changed("examples_ybr_color.dcm", "set/x/1.2.840.7")
    assert "several frames" in fedcausal_app.inspect("set")["warnings"][0]


def test_each_sample_is_read_or_refused_without_its_tags(caplog, capfd):
    caplog.set_level(logging.DEBUG)
    reasons = {}
    for path in SAMPLES.glob("*.dcm"):
        try:
            Reader().open(path)
        except UnreadableImageError as error:
            reasons[path.stem] = error.reason
    damaged = {name for name, reason in reasons.items() if "no image" not in reason}
    assert len(set(reasons.values())) == 2
    assert {"MR_truncated", "badVR"} <= damaged
    assert len(damaged) <= 5
    assert not [record for record in caplog.records if record.name.startswith("pydicom")]
    assert capfd.readouterr() == ("", "")


def write_patients(patient_of, tags_of=lambda number: {}):
    rng = np.random.default_rng(0)
    for site in ("blue", "grey"):
        for number in range(20):
            pixels = rng.normal(1000 + 500 * (number % 2), 50, (16, 16)).astype(np.int16)
            tags = {"PatientID": patient_of(site, number), "PatientName": "Secret^Name"}
            tags |= tags_of(number)
            changed("CT_small.dcm", f"set/{site}/{number % 2}/IM{number:02}", pixels, **tags)


def test_patients_stay_together_and_their_ids_stay_secret(capsys):
    write_patients(lambda site, n: f"Secret-{n // 4}" + site * (n >= 4))
    splits = open_data(resolve({"data": "set"})).load("grey", Preprocessing(8)).splits
    train, validation = ({*one.units} for one in splits.values())
    assert (len(train), len(validation), len(train | validation)) == (4, 1, 5)
    found = fedcausal_app.inspect("set", html="page.html")
    assert [one["at"] for one in found["shared_groups"]] == [["blue", "grey"]]
    run = fedcausal_app.run(**FOLDER_RUN | {"report": True, "progress": True}, data="set")
    assert "4 of the 20 images of 'blue' share pixels or a group" in run.result["warnings"][0]
    files = [Path("page.html"), *run.folder.rglob("*.*")]
    assert "Secret" not in json.dumps(found) + "".join(capsys.readouterr())
    assert not [path for path in files if b"Secret" in path.read_bytes()]


def test_one_id_for_everyone_is_no_patient():
    write_patients(lambda site, number: "Gone")
    assert "one patient id" in fedcausal_app.run(**FOLDER_RUN, data="set").result["warnings"][0]


@pytest.mark.parametrize("patient", ["", "Anonymous", "Gone"])
@pytest.mark.parametrize("tag", ["StudyInstanceUID", "SeriesInstanceUID"])
def test_without_patients_a_study_or_a_series_stays_together(patient, tag):
    write_patients(lambda site, number: patient, lambda number: {tag: f"2.25.{number // 4}"})
    for pattern, units in ((None, 5), ("none", 20)):
        data = open_data(resolve({"data": "set", "group_pattern": pattern, "domains": "grey"}))
        train, validation = (
            {*s.units} for s in data.load("grey", Preprocessing(8)).splits.values()
        )
        assert len(train) + len(validation) == len(train | validation) == units


def test_ct_has_one_window_at_all_sites_and_in_the_model():
    write_patients(lambda site, number: f"{site}{number}")
    soft, lung = (
        changed("CT_small.dcm", name, WindowCenter=centre, WindowWidth=width)
        for name, centre, width in (("soft", 40, 400), ("lung", -600, 1500))
    )
    units = pydicom.dcmread(soft).pixel_array - 1024.0
    assert np.abs(shown(lung)[..., 0] - np.clip((units + 1000) / 2000, 0, 1) * 255).max() <= 0.51
    assert fedcausal_app.inspect("set")["windows"] == {"blue": [-1000, 1000], "grey": [-1000, 1000]}
    model = fedcausal_app.load(fedcausal_app.run(**FOLDER_RUN, data="set"))
    first, second = model.predict([soft, lung])
    assert (model.spec.reader.ct_window, first.confidence) == ((-1000, 1000), second.confidence)
    own = fedcausal_app.load(fedcausal_app.run(**FOLDER_RUN, data="set", window="each")).reader
    assert own.open(soft) != own.open(lung)


def test_localizers_are_passed_over_however_many():
    kinds = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    write_patients(lambda site, n: f"{site}{n}", lambda n: {"ImageType": kinds} if n < 8 else {})
    found = fedcausal_app.inspect("set")
    assert (found["splits"], found["skipped"]) == ({"blue": 12, "grey": 12}, [])
    assert ["localizer" in why for why in found["ignored"].values()] == [True] * 16
    run = fedcausal_app.run(**FOLDER_RUN, data="set")
    assert run.result["tests"]["blue"]["count"] == fedcausal_app.evaluate(run, "set/blue")["count"]


@pytest.mark.parametrize("is_implicit", [True, False])
def test_a_file_with_neither_a_suffix_nor_a_preamble_is_found(is_implicit):
    file = pydicom.dcmread(SAMPLES / "MR_small.dcm")
    file.preamble = None
    del file.file_meta
    Path("set/x").mkdir(parents=True)
    pydicom.dcmwrite("set/x/IM0001", file, implicit_vr=is_implicit, little_endian=True)
    Path("set/x/notes").write_bytes(b"\x08\x00 no scan")
    assert fedcausal_app.inspect("set")["splits"] == {"set": 1}
    assert np.array_equal(shown(Path("set/x/IM0001").absolute()), shown("MR_small.dcm"))


def test_heic_is_read_upright():
    ramp = np.linspace(0, 255, 64 * 48).astype(np.uint8).reshape(48, 64)
    photo, exif = Image.fromarray(ramp).convert("RGB"), Image.Exif()
    exif[274] = 6
    save_image("photo.jpg", np.asarray(photo), exif=exif)
    pillow_heif.encode("RGB", photo.size, photo.tobytes(), "photo.HEIC", exif=exif.tobytes())
    heic, jpeg = (
        np.asarray(Reader().open(Path(name)), int) for name in ("photo.HEIC", "photo.jpg")
    )
    assert heic.shape == jpeg.shape == (64, 48, 3)
    assert np.abs(heic - jpeg).mean() < 3
