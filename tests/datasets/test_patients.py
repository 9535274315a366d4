"""Images that belong together are found, and stay on one side."""

import uuid
from collections import defaultdict
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support import FOLDER_RUN, noise, save_image

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data, read_collection
from fedcausal_app.planning.resolve import given_settings

PATIENTS = range(11, 31)
SURNAMES = [first + second for first in "bdfgh" for second in ("arlo", "endt", "ilch", "oyd")]


def touch(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).touch()


def groups_in(data, **settings):
    """The sets of files' names that share a group."""
    groups = defaultdict(set)
    for record in read_collection(given_settings({"data": data, **settings})).records:
        groups[record.group].add(record.image.relative_to(Path.cwd()).as_posix())
    return sorted(
        map(sorted, (files for group, files in groups.items() if group and len(files) > 1))
    )


@pytest.mark.parametrize(
    "styles",
    [
        ("{n}_left", "{n}_right"),
        ("left_{n}", "right_{n}"),
        ("patient{n}_slice1", "patient{n}_slice2", "patient{n}_slice3"),
        ("slice1_Patient-{n}", "slice2_Patient-{n}"),
        ("sub-{n}/1", "sub-{n}/2"),
        ("Patient {n}/study1/a", "Patient {n}/study2/a"),
        ("{n}/40X/a", "{n}/100X/a"),
        ("IM-00{n}-0001", "IM-00{n}-0002"),
        ("{n}", "{n} (2)", "{n}_flipped"),
        ("r{n}a", "r{n}b"),
        ("{name}_1", "{name}_2"),
        ("TCGA-A{n}-x0-y0", "TCGA-A{n}-x0-y256"),
        ("1{n}_77001{n}_MG", "2{n}_77001{n}_MG"),
    ],
)
@pytest.mark.parametrize("as_table", [False, True])
def test_patients_are_found_in_paths(styles, as_table):
    expected, rows = [], ["path,label"]
    for n, name in zip(PATIENTS, SURNAMES, strict=True):
        folder = "set" if as_table else f"set/north/{'xy'[n % 2]}"
        files = [f"{folder}/{style.format(n=n, name=name)}.png" for style in styles]
        expected.append(sorted(files))
        rows += [f"{file},{'xy'[n % 2]}" for file in files]
        list(map(touch, files))
    Path("list.csv").write_text("\n".join(rows))
    data = "list.csv" if as_table else "set"
    assert groups_in(data) == sorted(expected)
    assert groups_in(data, group_pattern="none") == []


@pytest.mark.parametrize(
    "style",
    [
        "{n}",
        "{label}_{n}",
        "{label} ({n})",
        "IMG_00{n}",
        "{hex}",
        "{uuid}",
        "{power}X/{n}",
        "scan{n}",
        "{kind}_{n}",
    ],
)
def test_names_that_only_count_give_no_groups(style):
    rng = np.random.default_rng(0)
    for label in ("cat", "dog", "cow"):
        for n in range(60):
            key = uuid.UUID(bytes=rng.bytes(16))
            name = style.format(
                n=n,
                label=label,
                hex=key.hex,
                uuid=key,
                power=40 * (n % 3 + 1),
                kind=f"big{label}" if n < 30 else label,
            )
            touch(f"set/north/{label}/{name}.png"), touch(f"set/south/{label}/{name}.png")
    assert groups_in("set") == []


@pytest.mark.parametrize("column", ["Fallnummer", "lesion_id", "StudyInstanceUID", "kid"])
def test_a_column_of_any_name_ties_images_together_and_measurements_do_not(column):
    rows = [f"path,label,sex,age,age_group,{column}"]
    for n in range(40):
        touch(f"{n}.png")
        rows.append(f"{n}.png,{'xy'[n // 2 % 2]},{'fm'[n % 2]},{30 + n % 23},{n % 3},K{n // 2}")
    Path("list.csv").write_text("\n".join(rows))
    assert groups_in("list.csv") == sorted([f"{n}.png", f"{n + 1}.png"] for n in range(0, 40, 2))
    notes = read_collection(given_settings({"data": "list.csv"})).notes
    assert any(f"20 groups, by the column {column!r}" in note for note in notes)
    assert groups_in("list.csv", columns={"group": "none"}) == []


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("group,MRN", lambda n: f"{n % 3},{n // 4}"),
        ("study_id,Fall", lambda n: f"{n // 2},K{n // 4}"),
        ("Datum,Fall", lambda n: f"2024-01-{1 + n % 28:02},K{n // 4}"),
        ("Hospital No", lambda n: f"H{n // 4}"),
        ("PT,site,patient_id", lambda n: f"{int(n == 0)},{['arm', 'back'][n % 2]},{n // 4}"),
        ("patient,Fall", lambda n: f"removed,K{n // 4}"),
    ],
)
def test_no_other_column_hides_the_patients(header, cells):
    rows = [f"{n:02}.png,{'xy'[n // 4 % 2]},{cells(n)}" for n in range(80)]
    Path("list.csv").write_text("\n".join([f"path,label,{header}", *rows]))
    assert groups_in("list.csv") == [[f"{n + k:02}.png" for k in range(4)] for n in range(0, 80, 4)]


def test_equal_names_in_a_folder_for_each_eye_are_one_patient():
    rows = [f"{eye}/{n}.png,{'xy'[n % 2]}" for n in PATIENTS for eye in ("left", "right")]
    Path("list.csv").write_text("\n".join(["path,label", *rows]))
    assert groups_in("list.csv") == [[f"left/{n}.png", f"right/{n}.png"] for n in PATIENTS]


def test_a_long_id_is_one_patient_across_classes_and_splits():
    for n, k in ((n, k) for n in PATIENTS for k in range(3)):
        label = ["benign", "malignant"][(n + k) % 2]
        touch(f"set/{'test' if k == 2 else 'train'}/{label}/{label}-10160{n}-{k}.png")
    assert list(map(len, groups_in("set"))) == [3] * 20


def test_a_python_datasets_copy_gives_no_groups():
    notes = fedcausal_app.inspect([(noise(n, (4, 4)), n % 2) for n in range(300)])["notes"]
    assert not [note for note in notes if "groups" in note]


def test_a_merged_cell_counts_for_all_its_rows():
    book = openpyxl.Workbook()
    book.active["B2"], book.active["C2"], book.active["D2"] = "patient", "image", "label"
    for n in range(6):
        touch(f"{n}.png")
        book.active.append([None, f"P{n // 3}", f"{n}.png", "xy"[n // 3]])
    for cells in ("B3:B5", "B6:B8", "D3:D5"):
        book.active.merge_cells(cells)
    book.save("list.xlsx")
    assert groups_in("list.xlsx") == [["0.png", "1.png", "2.png"], ["3.png", "4.png", "5.png"]]


def test_a_pattern_replaces_what_would_be_found():
    for name in ("x/a1_7", "x/a2_7", "y/a1_8", "y/b"):
        touch(f"set/{name}.png")
    assert groups_in("set", group_pattern=r"_(\d)") == [["set/x/a1_7.png", "set/x/a2_7.png"]]
    for pattern, fault in (("(P)", "matches no image"), ("P", "brackets"), ("(", "no regular")):
        with pytest.raises(InputError, match=fault):
            groups_in("set", group_pattern=pattern)


def test_the_same_groups_serve_splits_intervals_and_drift(trained):
    for site, n in ((site, n) for site in ("blue", "grey") for n in PATIENTS):
        for k in range(3):
            save_image(f"set/{site}/{'xy'[n % 2]}/{n}_{k}.png", noise([ord(site[0]), n, k]))
    splits = open_data(given_settings({"data": "set"})).load("grey", Preprocessing(8)).splits
    train, validation = ({*split.units} for split in splits.values())
    assert (len(train), len(validation), len(train | validation)) == (16, 4, 20)
    run = fedcausal_app.run(**FOLDER_RUN, data="set")
    scores = run.result["tests"]["blue"]
    assert (scores["count"], scores["effective_count"]) == (60, 20)
    assert fedcausal_app.evaluate(run, "set/blue")["effective_count"] == 20
    for n in PATIENTS[8:]:
        for path in Path("set/blue").glob(f"*/{n}_*"):
            path.unlink()
    with pytest.raises(InputError, match="patients, and there are 8"):
        fedcausal_app.monitor(trained, "set/blue")


@pytest.mark.parametrize(
    ("style", "layout"),
    [
        ("{site}/patient{n}/{label}", "site/group/class"),
        ("{n}{n}/{label}", "group/class"),
        ("{label}/case_{n}", "class/group"),
    ],
)
def test_patients_folders_become_neither_classes_nor_sites(style, layout):
    for n in PATIENTS:
        folder = style.format(site=f"site{'ab'[n // 21]}", n=n, label="xy"[n % 2])
        touch(f"set/{folder}/1.png"), touch(f"set/{folder}/2.png")
    with pytest.raises(InputError, match=f"--set layout={layout}"):
        groups_in("set")
    assert len(groups_in("set", layout=layout)) == 20
