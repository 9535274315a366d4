"""Label files in the layouts that public sets and labelling tools use."""

import json
import re
import shlex
from pathlib import Path

import openpyxl
import pandas
import pytest
from PIL import Image
from support import FOLDER_RUN, call_main, noise, save_image

import fedcausal_app
from fedcausal_app import InputError, inspect
from fedcausal_app.datasets import read_collection
from fedcausal_app.datasets.checks.classes import class_faults
from fedcausal_app.planning.resolve import given_settings


def write(text, name="list.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def listed(data, **settings):
    """Each image's path from here, with its label, site, split and group."""
    records = read_collection(given_settings({"data": data, **settings})).records
    return {str(one.image.relative_to(Path.cwd())): tuple(one[1:5]) for one in records}


def labels(data, **settings):
    return {path: cells[0] for path, cells in listed(data, **settings).items()}


@pytest.fixture
def two():
    save_image("part 1/a.jpg"), save_image("part 2/b.png")
    return {"part 1/a.jpg": "mel", "part 2/b.png": "nv"}


@pytest.mark.parametrize(
    "text",
    [
        "lesion_id,image_id,dx,dx_type,age\nL1,a,mel,histo,80\nL2,b,nv,histo,45\n",
        "image,mel,nv,UNK\na,1.0E+00,0.0,0.0\nb,0.0,1.0,0.0\n",
        "filename, mel, nv, Unlabeled\na.jpg, 1, 0, 0\nb.png, 0, 1, 0\n",
        "Image Index,Finding Labels,Follow-up #\na.jpg,mel,0\nb.png,nv,1\n",
        "choice,id,image\nmel,1,/data/upload/3/0f3a2b1c-a.jpg\n"
        "nv,2,/data/local-files/?d=study/part%202/b.png\n",
        "path,label\nD:\\study\\part 1\\A.JPG,mel\nD:\\study\\part 2\\b.png,nv\n",
        "path,label\nstudy-v1/part 1/a.jpg,mel\nstudy-v1/part 2/b,nv\n",
    ],
)
def test_layouts_that_need_no_setting(two, text):
    assert labels(write(text)) == two


def test_json_lines_a_json_list_and_a_workbook(two):
    rows = [{"file_name": path, "label": label, "age": 50} for path, label in two.items()]
    assert labels(write("\n".join(map(json.dumps, rows)) + "\n\n", "list.jsonl")) == two
    assert labels(write(json.dumps(rows, indent=1), "list.json")) == two
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Cases")
    for row in (["Study 7"], [], ["File", "Class", "Patient"], ["a", 1, 17], ["b", 2.0, "x"]):
        sheet.append(row)
    book.save("list.xlsx")
    assert list(listed("list.xlsx").values()) == [
        ("1", "images", "", "17"),
        ("2", "images", "", "x"),
    ]
    assert "the sheet 'Cases' is read, and not 'Sheet'" in " ".join(inspect("list.xlsx")["notes"])
    with pytest.raises(InputError, match="line 2: it is not JSON"):
        labels(write('{"path": "a"}\n{"path": \n', "list.jsonl"))


@pytest.mark.parametrize(
    "text",
    [
        "Nr;Aufnahme Datei;Befund\n1;a.jpg;mel\n2;b.png;nv\n3;a.jpg;mel\n",
        "id_code,age,level\na,1,mel\nb,1,nv\n",
    ],
)
def test_the_suggested_settings_read_the_file(two, text):
    with pytest.raises(InputError, match="'mel' \\(") as error:
        labels(write(text))
    flag = shlex.split(str(error.value).splitlines()[1], comments=True)
    assert labels("list.csv", set=flag[1:]) == two


def test_columns_that_could_have_a_role_are_named(two, capsys, monkeypatch):
    write("path,label,site,hospital,lesion_id,part,age\na,x,arm,n,1,train,3\nb,y,leg,s,2,test,4\n")
    found = inspect("list.csv")
    assert found["columns"] == {"path": "path", "label": "label", "site": "hospital"}
    assert list(found["ignored"]) == ["site", "lesion_id", "part", "age"]
    advice = re.findall(r"--set (columns\S+)", " ".join(found["warnings"]))
    assert advice == ["columns.split=part"]
    advice.append("columns.group=lesion_id")
    assert listed("list.csv", set=advice)["part 2/b.png"] == ("y", "s", "test", "2")
    flags = [word for pair in [*advice, "columns.site=none"] for word in ("--set", pair)]
    found = json.loads(call_main(capsys, monkeypatch, "inspect", "list.csv", "--json", *flags)[1])
    assert list(found["domains"]) == ["train", "test"]
    assert [each["level"] for each in found["findings"]] == ["blocks", "minor"]  # it has two images
    with pytest.raises(InputError, match=r"Did you mean 'hospital'.*has the header 'path,label"):
        inspect("list.csv", columns={"site": "hospitl"})


def test_an_id_must_match_one_file(two):
    save_image("masks/a.png"), save_image("old/b.jpg")
    write("image_id,dx\na,mel\nb,nv\n", "tables/list.csv")
    with pytest.raises(InputError, match=r"'b' matches both .*old/b.jpg and .*part 2/b.png"):
        labels("tables/list.csv", images=".")
    assert labels("tables/list.csv", images="part 1,part 2") == two
    with pytest.raises(InputError, match="set images=FOLDER"):
        fedcausal_app.run(**FOLDER_RUN | {"target": None}, data="tables/list.csv")


@pytest.mark.parametrize("start", ["", "D:/old/", "old/", "{here}/"])
def test_a_missing_file_does_not_get_its_namesake(start):
    for name in ("dog/1.png", "dog/2.png", "cat/3.png"):
        save_image(name)
    rows = ("dog/1.png,dog", "cat/3.png,cat", "cat/2.png,cat", "cow/2.png,cow", "cow/1.png,cow")
    found = inspect(
        write("path,label\n" + "".join(f"{start.format(here=Path.cwd())}{r}\n" for r in rows))
    )
    assert (found["domains"], len(found["skipped"])) == ({"images": {"cat": 1, "dog": 1}}, 3)


@pytest.mark.parametrize("both", ["spot|fluid", '"spot, fluid"', "\"['fluid', 'spot']\""])
def test_one_finding_of_several_in_a_cell(both):
    cells = ["clear", "spot", "fluid", both]
    write("path,label\n" + "".join(f"{save_image(f'{n}.png')},{c}\n" for n, c in enumerate(cells)))
    assert "--set finding=" in inspect("list.csv")["warnings"][0]
    assert [*labels("list.csv", finding="Fluid").values()] == ["no fluid"] * 2 + ["fluid"] * 2
    with pytest.raises(InputError, match="Did you mean 'fluid'"):
        labels("list.csv", finding="fluids")


def test_one_finding_of_several_columns():
    rows = ["Path,Sex,No Finding,Edema,Lung Lesion"]
    for number, cells in enumerate(["1.0,,", ",1.0,1.0", ",-1.0,1.0", ",0.0,-1.0"]):
        path = save_image(f"train/patient{number // 2}/study{number}/view1.jpg")
        rows.append(f"Chest-v1.0/{path},F,{cells}")
    with pytest.raises(InputError, match="--set finding=Edema"):
        inspect(write("\n".join(rows)))
    found = [(label, group) for label, *_, group in listed("list.csv", finding="edema").values()]
    assert [label for label, _ in found] == ["no Edema", "Edema", "no Edema"]
    assert found[0][1] == found[1][1] != found[2][1]
    assert "1 row with -1" in inspect("list.csv", finding="Edema")["warnings"][0]
    unsure = labels("list.csv", finding="Edema", uncertain="positive")
    assert list(unsure.values()) == ["no Edema", "Edema", "Edema", "no Edema"]
    assert "finding=Edema" in inspect("list.csv", columns={"label": "Edema"})["warnings"][0]


@pytest.mark.parametrize(
    ("common", "rare", "is_near"),
    [
        ("healthy", "healthy.", True),
        ("ill", "ill\0", True),
        ("malignant", "maligant", True),
        ("benign", "bengin", True),
        ("grade 1", "grade 2", False),
        ("stage II", "stage III", False),
        ("HER2+", "HER2-", False),
        ("type A", "type B", False),
        ("normal", "abnormal", False),
    ],
)
def test_near_spellings(common, rare, is_near):
    rows = "".join(f"{n}.png,{label}\n" for n, label in enumerate([common] * 5 + [rare]))
    found = read_collection(given_settings({"data": write("path,label\n" + rows)}))
    faults = class_faults(found.by_domain(), {}, ())
    assert [f"{rare!r} and {common!r}" in str(one) for one in faults] == [True] * is_near


def test_a_class_called_na_is_explained():
    found = inspect(write(f"path,label\n{save_image('a.png')},None\nb.png,NA\n"))
    assert "'NA' counts as blank" in found["skipped"][0]["reason"]


def test_a_folders_own_label_files():
    for part in ("train", "valid"):
        save_image(f"set/{part}/a.png"), save_image(f"set/{part}/b.png")
        write("filename, ill, well\na.png, 1, 0\nb.png, 0, 1\n", f"set/{part}/_classes.csv")
    save_image("set/train/new.png")
    found = inspect("set")
    assert found["domains"] == {"train": {"ill": 1, "well": 1}, "valid": {"ill": 1, "well": 1}}
    assert [Path(name).name for name in found["ignored"]] == ["new.png"]


def test_metadata_beats_the_folders_but_keeps_their_sites():
    paths = [save_image(f"set/{s}/{c}/1.png").relative_to("set") for s in "ab" for c in "xy"]
    write("file_name,label\n" + "".join(f"{p},{p.parts[1]}\n" for p in paths), "set/metadata.csv")
    assert list(inspect("set")["domains"]) == ["a", "b"]
    write("file_name,label\n" + "".join(f"{p},{p.parts[0]}!\n" for p in paths), "set/metadata.csv")
    assert inspect("set")["domains"] == {"set": {"a!": 2, "b!": 2}}
    assert inspect("set", layout="site/class")["classes"] == ["x", "y"]
    write("file_name,caption\na/x/1.png,A cat\n", "set/metadata.csv")
    assert "metadata.csv has no column that could be the label" in inspect("set")["warnings"][0]


def test_data_frames_and_hugging_face_datasets(two):
    import datasets

    frame = pandas.DataFrame({"Bild": list(two), "Befund": [1, 2], "age": [None, 3.5]})
    assert inspect(frame, columns={"label": "Befund"})["classes"] == ["1", "2"]
    frame = pandas.DataFrame({"image_id": ["a", "b"], "dx": ["mel", "nv"]})
    assert inspect(frame, images=".")["domains"] == {"images": {"mel": 1, "nv": 1}}
    kinds = {"photo": datasets.Image(), "kind": datasets.ClassLabel(names=["cat", "dog"])}
    columns = {"photo": [Image.fromarray(noise(n)) for n in range(3)], "kind": [0, 1, 1]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
    for one in (dataset, dataset.cast_column("photo", datasets.Image(decode=False))):
        found = inspect(datasets.DatasetDict(train=one))
        assert found["domains"] == {"train": {"cat": 1, "dog": 2}}
        assert found["columns"] == {"path": "photo", "label": "kind", "split": "split"}


def test_a_run_evaluate_and_predict_read_one_file_alike(domains, capsys, monkeypatch):
    paths = sorted(domains.glob("*/*/*"))
    rows = [f"C:\\{'/'.join(p.parts[-3:])[:-4]},{p.parts[-2]},{p.parts[-3]},x\n" for p in paths]
    write("scan,kind,place,note\n" + "".join(rows))
    write("scan,kind\n" + "".join(row.split(",blue")[0] + "\n" for row in rows[:60]), "blue.csv")
    pairs = ["columns.path=scan", "columns.label=kind", f"images={domains}"]
    run = fedcausal_app.run(**FOLDER_RUN, data="list.csv", set=[*pairs, "columns.site=place"])
    assert "'place' as the site. Ignored: 'note'." in run.result["sites"]["grey"]["notes"][0]
    assert fedcausal_app.resume(run, rounds=3, progress=False).result["rounds"] == 3
    flags = [word for pair in pairs for word in ("--set", pair)]
    scores = call_main(capsys, monkeypatch, "evaluate", run.folder, "blue.csv", "--json", *flags)
    stored = json.loads((run.folder / "result.json").read_text())["tests"]["blue"]
    assert json.loads(scores[1])["loss"] == pytest.approx(stored["loss"])
    output = call_main(capsys, monkeypatch, "predict", run.folder, "blue.csv", *flags)[1]
    assert output == call_main(capsys, monkeypatch, "predict", run.folder, domains / "blue")[1]
