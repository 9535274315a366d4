"""Tables and exports as people have them give the right labels, or stop with advice that works."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from support import noise, save_image
from torchvision.datasets import ImageFolder

from fedcausal_app import InputError, inspect
from fedcausal_app.datasets import read_collection
from fedcausal_app.planning.resolve import given_settings

NUMBERS = range(1, 25)
RIGHT = {f"images/{n:04}.png": "xy"[n % 2] for n in NUMBERS}


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def write(header, row, name="list.csv"):
    """A table with what `row` gives for each number and its label."""
    rows = (row(n, "xy"[n % 2]) for n in NUMBERS)
    Path(name).write_text("\n".join(filter(None, [header, *rows])))
    return name


def read(data, **settings):
    return read_collection(given_settings({"data": data, **settings}))


def labels(data, **settings):
    records = read(data, **settings).records
    return {record.image.relative_to(Path.cwd()).as_posix(): record.label for record in records}


def offered(data, **settings):
    """The settings that a refusal offers, a line each."""
    with pytest.raises(InputError, match="Pick one") as caught:
        read(data, **settings)
    return [shlex.split(line, comments=True)[1] for line in str(caught.value).splitlines()[1:]]


@pytest.fixture(autouse=True)
def images():
    touch(*RIGHT)


@pytest.mark.parametrize(
    ("header", "row", "name"),
    [
        ("id,label", lambda n, label: f"{n},{label}", "list.csv"),
        (",Nummer,label", lambda n, label: f"{n - 1},{n}.0,{label}", "list.csv"),
        ("x,patientId,label", lambda n, label: f"{100 + n},{n:04},{label}", "list.csv"),
        ("image,Bild,label", lambda n, label: f"scan {n},{n:04}.png,{label}", "list.csv"),
        ("", lambda n, label: f"images/{n:04}.png,{label}", "list.csv"),
        ("", lambda n, label: f"{label};{n:04}", "list.csv"),
        ("", lambda n, label: f"images/{n:04}.png {label}", "list.txt"),
        ("file,label,class_id", lambda n, label: f"{n},{label},{n % 2}", "list.csv"),
        (
            "file,dx,dx_type,label_source",
            lambda n, label: f"{n},{label},{n % 3},{n % 5}",
            "list.csv",
        ),
    ],
)
def test_the_path_is_the_column_that_names_files(header, row, name):
    assert labels(write(header, row, name)) == RIGHT


def test_two_columns_that_name_different_files_are_offered():
    write("first,second,label", lambda n, label: f"{n},{25 - n},{label}")
    assert offered("list.csv") == ["columns.path=first", "columns.path=second"]


def test_a_label_is_never_guessed():
    write("file,diagnosis,kind,target", lambda n, c: f"{n},{n % 3},{c},{n % 2}")
    options = offered("list.csv")
    assert options == [f"columns.label={name}" for name in ("diagnosis", "target", "kind")]
    assert labels("list.csv", set=options[2:]) == RIGHT
    write("file,label,class", lambda n, label: f"{n},{n % 3},{label}")
    assert len(offered("list.csv")) == 2
    assert labels("list.csv", classes="x,y") == RIGHT
    write("file,diagnosis", lambda n, label: f"{n},{label if n < 6 else 'unknown'}")
    assert offered("list.csv") == ["columns.label=diagnosis"]
    write("file,label", lambda n, label: f"{n},{n / 7}")
    assert offered("list.csv") == ["columns.label=label"]


def test_columns_of_ones_and_zeros_are_the_label_only_if_nothing_else_could_be():
    write("file,male,female,result", lambda n, label: f"{n},{n % 2},{1 - n % 2},{label}")
    assert {"columns.label=male,female", "columns.label=result"} <= set(offered("list.csv"))


def test_no_row_of_a_file_without_a_header_is_lost_or_cut():
    write("", lambda n, label: f"images/{n:04}.png {'no ' * (n > 5)}tumour", "list.txt")
    assert list(labels("list.txt").values()) == ["tumour"] * 5 + ["no tumour"] * 19
    assert (
        len(labels(write("", lambda n, label: f"{n:04}.png,{'image' if n == 5 else label}"))) == 24
    )


def test_neither_a_coordinate_nor_a_site_is_offered_as_the_label():
    write("file,x,location,Target", lambda n, c: f"{n},1,{n % 3},{c}\n{n},2,{n % 3},{c}")
    assert offered("list.csv") == ["columns.label=Target"]


def test_a_row_may_name_a_folder():
    touch(*(f"studies/{n:03}/{view}.png" for n in NUMBERS for view in ("a", "b", "b_mask")))
    for cell in ("studies/{:03}", "{}"):
        write("study,label", lambda n, label, cell=cell: f"{cell.format(n)},{label}")
        records = read("list.csv", images="studies" if cell == "{}" else None).records
        assert [(r.image.parent.name, r.label) for r in records[:3:2]] == [
            ("001", "y"),
            ("002", "x"),
        ]
        assert (len(records), len({record.group for record in records})) == (48, 24)


def test_a_column_for_each_eye():
    touch(*(f"eyes/{eye}{n}.png" for n in NUMBERS for eye in "ab"))
    write("ID,Left-Eye,Right-Eye,label", lambda n, label: f"{n + 50},a{n}.png,b{n}.png,{label}")
    records = read("list.csv").records
    assert (len(records), len({record.group for record in records})) == (48, 24)
    left = read("list.csv", columns={"path": "Left-Eye,none"})
    assert (len(left.records), str(Path("eyes/b1.png").absolute()) in left.ignored) == (24, True)
    write("left,right,left_dx,right_dx", lambda n, label: f"a{n},b{n},{label},z")
    found = labels("list.csv", columns={"label": "left_dx"})
    assert (found["eyes/a1.png"], found["eyes/b1.png"]) == ("y", "z")
    write("left,right,OS_dx,OD_dx", lambda n, label: f"a{n},b{n},{label},z")
    assert labels("list.csv", columns={"label": "OD_dx"}) == found
    write("left,right,left_dx", lambda n, label: f"a{n},b{n},{label}")
    assert len(labels("list.csv", columns={"label": "left_dx"})) == 24


def test_a_row_for_each_finding_and_reader():
    def rows(n, label):
        seen = {"R1": ["fluid", *["spot"] * (n <= 12)], "R2": ["spot" if n <= 8 else "none"]}
        seen |= {"R3": ["spot" if n <= 10 else "fluid"]} if n != 12 else {}
        return "\n".join(f"{n},{name},{reader}" for reader in seen for name in seen[reader])

    with pytest.raises(InputError, match="--set finding=fluid"):
        read(write("image_id,class_name,rad_id", rows))
    listed = read("list.csv", finding="spot")
    assert [record.label for record in listed.records] == ["spot"] * 10 + ["no spot"] * 13
    assert "The readers differ on 4 images" in listed.warnings[0]


@pytest.mark.parametrize("separator", ["|", ";", ", ", " + ", "/", " ", " and ", "\n"])
def test_findings_in_a_cell_are_found_with_any_usual_separator(separator):
    cells = [["haze", "road"], ["road"], ["water", "haze"], ["water", "road"]]
    write("file,labels", lambda n, label: f'{n},"{separator.join(cells[n % 4])}"')
    found = labels("list.csv", finding="haze")
    assert found == {path: {"x": "haze", "y": "no haze"}[label] for path, label in RIGHT.items()}


def test_a_name_of_two_words_is_one_finding():
    write("file,label", lambda n, label: f"{n},{['no tumour', 'tumour', 'old scar'][n % 3]}")
    assert list(labels("list.csv", finding="tumour").values()).count("tumour") == 8


def exports():
    items = list(enumerate(RIGHT.items()))
    yield {
        "images": [{"id": n, "file_name": Path(path).name, "width": 8} for n, (path, _) in items],
        "annotations": [{"image_id": n, "category_id": ord(label)} for n, (_, label) in items * 2],
        "categories": [{"id": ord(label), "name": label} for label in "xy"],
    }

    def notes(label):
        answer = {"type": "choices", "from_name": "choice", "value": {"choices": [label]}}
        return [{"result": [answer], "completed_by": 1}, {"result": [], "was_cancelled": True}]

    yield [
        {"id": n, "data": {"image": f"/data/upload/1/0a1b2c3d-{path[7:]}"}, "annotations": notes(c)}
        for n, (path, c) in items
    ]
    yield {Path(path).name: label for path, label in RIGHT.items()}
    rows = [{"image": path, "label": label} for path, label in RIGHT.items()]
    yield {"training": rows[:20], "test": rows[20:]}
    yield {"classes": ["x", "y"], "labels": {p[7:11]: "xy".index(c) for p, c in RIGHT.items()}}
    yield {
        "samples": [
            {"_id": {"$oid": f"{n}f"}, "filepath": path, "ground_truth": {"label": label}}
            for n, (path, label) in items
        ]
    }


@pytest.mark.parametrize("export", exports(), ids=range(6))
@pytest.mark.parametrize("indent", [None, 2])
def test_exports(export, indent):
    Path("export.json").write_text(json.dumps(export, indent=indent))
    assert labels("export.json") == RIGHT


def test_medmnist():
    images = np.random.default_rng(0).integers(0, 256, (12, 28, 28), np.uint8)
    sizes = {"train": slice(8), "val": slice(8, 10), "test": slice(10, 12)}
    for flags, finding in (
        (np.arange(12)[:, None] % 2, None),
        (np.tile(np.eye(2, 3), (6, 1)), "1"),
    ):
        arrays = {f"{part}_images": images[rows] for part, rows in sizes.items()}
        np.savez("set.npz", **arrays, **{f"{p}_labels": flags[rows] for p, rows in sizes.items()})
        found = inspect("set.npz", finding=finding)["domains"]
        assert {part: found[part]["1"] for part in sizes} == {"train": 4, "val": 1, "test": 1}
    np.savez("set.npz", train_images=np.array([{}]), train_labels=[0])
    with pytest.raises(InputError, match="train_images and train_labels"):
        inspect("set.npz")


def test_an_image_that_a_table_leaves_out_is_counted():
    listed = read(write("file,label", lambda n, label: f"{n},{label}" if n > 4 else ""))
    assert list(listed.ignored.values()) == ["not in list.csv"] * 4


def test_an_unlabelled_folder_is_no_class_unless_it_is_named():
    touch("set/x/1.png", "set/y/1.png", "set/no_label/1.png")
    assert set(labels("set").values()) == {"x", "y"}
    assert len(labels("set", classes="x,y,no_label")) == 3


def test_a_remapped_image_folder_keeps_its_names():
    for n in range(3):
        save_image(f"set/{'healthy' if n else 'ill'}/{n}.png", noise(n))

    class Numbered(ImageFolder):
        def find_classes(self, directory):
            return ["healthy", "ill"], {"ill": 0, "healthy": 1}

    sites = {"a": ImageFolder("set", target_transform=lambda n: 1 - n), "b": Numbered("set")}
    assert inspect(sites)["domains"] == {site: {"healthy": 2, "ill": 1} for site in "ab"}
    with pytest.raises(InputError, match="its site must be one name"):
        inspect([(noise(0), 0, np.array([0, 3, 1]))])
