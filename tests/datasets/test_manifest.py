"""Manifests, and the Python datasets that become one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, FOLDER_RUN, final_hash
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Normalize, ToTensor

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.names import name_key
from fedcausal_app.datasets import read_collection
from fedcausal_app.planning.resolve import resolve


@pytest.fixture
def clean(domains):
    shutil.copytree(domains, "café")
    paths = sorted(Path("café").glob("*/*/*"))
    return "path,label,site\n" + "".join(f"{p},{p.parts[2]},{p.parts[1]}\n" for p in paths)


def read(text, encoding="utf-8"):
    Path("list.csv").write_bytes(text.encode(encoding))
    return read_collection(resolve({"data": "list.csv"}))


def test_a_manifest_gives_the_folders_result(clean, domains):
    header, *rows = clean.splitlines()
    read("\n".join([header, *rows[::-1]]))
    runs = [fedcausal_app.run(**FOLDER_RUN, data=data) for data in ("list.csv", domains)]
    assert final_hash(runs[0]) == final_hash(runs[1])


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace(",", ";").replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace(",", "\t"), "utf-16"),
        (lambda text: text.replace("/", "\\").upper(), "cp1252"),
        (lambda text: text.replace("\n", "\n\n,,\n").replace(",", " , "), "utf-8"),
        (lambda text: "sep=,\nMy images, 2024\n\n" + text.replace("\n", ",,\r"), "utf-8"),
        (lambda text: text.replace("path,label,site", "File Name,Class,Domain"), "utf-8"),
        (lambda text: text.replace("é", "e\u0301") + text, "utf-8"),
        (lambda text: text.replace(",one,", ',"One",', 5), "utf-8"),
    ],
)
def test_files_as_people_save_them(clean, change, encoding):
    def content(collection):
        return [(one.image, *map(name_key, one[1:5])) for one in collection.records]

    assert content(read(change(clean), encoding)) == content(read(clean))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png\n", "no column that could be the label"),
        ("", "is empty"),
        ("path,label\n", "no labelled image"),
        ("path,label,label\na.png,cat,dog\n", "two columns called 'label'"),
        ("path,label\na.png,cat\na.png,dog\n", "lines 2 and 3 disagree"),
        ("path,label\na,1.png,cat\n", "line 2: its cells do not match"),
        ('path,label\n"a.png,cat\nb.png,dog\n', "Close each quote"),
        ("path,label,split\na.png,cat,holdout\n", "line 2: unknown split 'holdout'"),
        ("path,label,site\na.png,cat,x\nb.png,cat,\n", "b.png has no site"),
        ("path,label\na.png,A\nb.png,a\n", "both 'A' and 'a'"),
        ("path,label,split,patient\na.png,x,train,7\nb.png,x,val,7\n", "group '7' is in both"),
        ("PK\x03\x04", "Save it as CSV"),
    ],
)
def test_bad_manifests(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_rows_without_a_label_or_a_file_are_named(clean):
    read(clean + "new.png,,grey\ngone.png,one,grey\n")
    reasons = [one["reason"] for one in fedcausal_app.inspect("list.csv")["skipped"]]
    assert reasons == ["no label in line 182", "no such file"]


def test_a_patient_at_a_source_and_a_target_is_a_leak(clean):
    header, *rows = clean.splitlines()
    patients = [index // 2 if index > 3 else 50 for index in range(len(rows))]
    read("\n".join([header + ",Patient ID", *map("{},{}".format, rows, patients)]))
    (warning,) = fedcausal_app.run(**FOLDER_RUN, data="list.csv").result["warnings"]
    assert warning.startswith("4 of the 60 images of 'blue' share pixels or a group with a source")


@pytest.mark.parametrize("transform", [None, ToTensor(), np.asarray])
def test_python_datasets_for_each_site(domains, transform):
    sites = {folder.name: ImageFolder(folder, transform) for folder in domains.iterdir()}
    run = fedcausal_app.run(**FOLDER_RUN | {"rounds": 8}, data=sites)
    assert run.result["classes"] == CLASSES
    test = run.result["tests"]["blue"]
    assert (test["count"], test["accuracy"] > 0.8) == (60, True)
    assert fedcausal_app.load(run).evaluate(domains / "blue")["loss"] == pytest.approx(test["loss"])


def test_splits_subsets_and_unlabelled_items(domains):
    whole = ImageFolder(domains / "grey", lambda image: np.asarray(image, int).transpose(2, 0, 1))
    whole.samples[0] = whole.samples[0][0], -1
    found = fedcausal_app.inspect({"train": Subset(whole, range(30)), "test": Subset(whole, [59])})
    assert found["domains"] == {"train": {"one": 19, "two": 10}, "test": {"zero": 1}}
    assert [one["reason"] for one in found["skipped"]] == ["no label in line 2"]


def test_blank_cells_and_a_groups_split():
    text = "path,label,site_id,split,Patient No\na,x,h,test,1\nb,x,h,,01\nc,x,h,NA,N/A\nd,NA,h,,2\n"
    assert [one[2:5] for one in read(text).records] == [
        ("h", "test", "1"),
        ("h", "test", "01"),
        ("h", "", ""),
    ]


def test_a_python_dataset_by_name(monkeypatch, tmp_path):
    Path("my_images.py").write_text(
        "import numpy as np\n"
        "def load():\n"
        "    return [{'image': np.full((4, 4), n, 'uint8'), 'label': n % 2, 'site': 'ab'[n < 4]}\n"
        "            for n in range(10)]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    found = fedcausal_app.inspect("my_images:load")["domains"]
    assert found == {"a": {"0": 3, "1": 3}, "b": {"0": 2, "1": 2}}


def test_bad_python_datasets(domains):
    normalised = ImageFolder(domains / "grey", Compose([ToTensor(), Normalize(0.5, 0.5)]))
    with pytest.raises(InputError, match=r"item 0.*remove any normalisation"):
        fedcausal_app.inspect(normalised)
    with pytest.raises(InputError, match=r"item 0.*\(image, label\)"):
        fedcausal_app.inspect([Image.new("L", (4, 4))])
