import shutil
from pathlib import Path

import pytest
from support import CLASSES, FOLDER_RUN, final_hash

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.datasets import open_data
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.settings import resolve


@pytest.fixture
def copy(domains):
    return Path(shutil.copytree(domains, "copy"))


def test_several_clients_share_a_domain_without_overlap(domains):
    data = open_data(resolve({"data": domains, "target": "blue", "clients": 5}))
    assert data.sources == ["grey/0", "grey/1", "yellow/0", "yellow/1", "yellow/2"]
    assert data.targets == ["blue"]
    splits = [
        split
        for site in data.sources[2:]
        for split in data.load(site, Preprocessing(8)).splits.values()
    ]
    assert [len(split) for split in splits] == [16, 4] * 3
    assert sorted(row for split in splits for row in split.rows) == list(range(60))


def test_a_site_that_lacks_a_class_shifts_no_label(copy):
    shutil.rmtree(copy / "grey/one")
    shutil.rmtree(copy / "blue/one")
    result = fedcausal_app.run(**FOLDER_RUN | {"rounds": 8}, data=copy).result
    assert result["classes"] == CLASSES
    assert result["tests"]["blue"]["count"] == 40
    assert result["tests"]["blue"]["accuracy"] > 0.8


def test_unreadable_files_are_named_and_change_nothing(domains, copy):
    (copy / "grey/one/00-empty.png").touch()
    (copy / "grey/two/00-cut.png").write_bytes((copy / "grey/two/00.png").read_bytes()[:60])
    (copy / "grey/two/gone.png").symlink_to("nowhere")
    shutil.copy(copy / "grey/two/00.png", copy / "yellow/stray.png")
    dirty = fedcausal_app.run(**FOLDER_RUN, data=copy)
    assert final_hash(dirty) == final_hash(fedcausal_app.run(**FOLDER_RUN, data=domains))
    skipped = dirty.result["sites"]["grey"]["skipped"]
    assert {Path(path).stem for path in skipped} == {"00-cut", "00-empty", "gone", "stray"}
    assert "Skipped 4 file" in dirty.result["warnings"][0]


def test_a_class_that_only_the_target_has_is_left_out_with_a_warning(copy):
    shutil.copytree(copy / "blue/one", copy / "blue/seven")
    result = fedcausal_app.run(**FOLDER_RUN, data=copy).result
    assert (result["classes"], result["tests"]["blue"]["count"]) == (CLASSES, 60)
    assert "seven" in result["warnings"][0]


def test_without_a_target_no_test_is_claimed(domains):
    result = fedcausal_app.run(**FOLDER_RUN | {"target": None}, data=domains).result
    assert (list(result["sites"]), result["tests"]) == (["blue", "grey", "yellow"], {})


def test_split_folders_are_not_taken_for_classes(domains):
    for split in ("train", "Test"):
        shutil.copytree(domains / "grey", Path("data/grey", split))
    with pytest.raises(InputError, match="holds Test, train"):
        open_data(resolve({"data": "data"}))


@pytest.mark.parametrize("domain", ["grey", "blue"])
def test_classes_that_differ_only_in_case_are_refused(copy, domain):
    (copy / domain / "one").rename(copy / domain / "One")
    with pytest.raises(InputError, match="'One' and 'one'"):
        fedcausal_app.run(**FOLDER_RUN, data=copy)


def test_one_class_is_refused_and_leaves_no_folder(copy):
    for folder in [*copy.glob("*/one"), *copy.glob("*/two")]:
        shutil.rmtree(folder)
    with pytest.raises(InputError, match="only the class 'zero'"):
        fedcausal_app.run(**FOLDER_RUN, data=copy, out="out")
    assert not Path("out").exists()
