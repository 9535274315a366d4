import shutil
from pathlib import Path

import pytest
from support import CLASSES, FOLDER_RUN, final_hash

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.names import name_key
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data
from fedcausal_app.datasets.records import Collection, Record
from fedcausal_app.planning.resolve import resolve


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
    assert len(dirty.result["sites"]["grey"]["skipped"]) == 4
    skipped = fedcausal_app.inspect(copy)["skipped"]
    assert {Path(one["path"]).stem for one in skipped} == {"00-cut", "00-empty", "gone", "stray"}
    assert "Skipped 4 file" in dirty.result["warnings"][0]


def test_a_class_that_only_the_target_has_stops_the_run_unless_it_is_ignored(copy):
    shutil.copytree(copy / "blue/one", copy / "blue/seven")
    with pytest.raises(InputError, match=r"'blue' has labels .* --set labels\.seven=CLASS"):
        fedcausal_app.run(**FOLDER_RUN, data=copy)
    result = fedcausal_app.run(**FOLDER_RUN, data=copy, labels={"seven": "ignore"}).result
    assert (result["classes"], result["tests"]["blue"]["count"]) == (CLASSES, 60)


def test_without_a_target_no_test_is_claimed(domains):
    result = fedcausal_app.run(**FOLDER_RUN | {"target": None}, data=domains).result
    assert (list(result["sites"]), result["tests"]) == (["blue", "grey", "yellow"], {})


def rearranged(domains, place):
    """A copy with each image at `place(domain, label, number)`."""
    for path in domains.glob("*/*/*"):
        if folder := place(path.parts[-3], path.parts[-2], int(path.stem)):
            Path("data", folder).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path("data", folder, f"{path.parts[-3]}{path.name}"))
    return "data"


def sizes(**settings):
    data = open_data(resolve(settings))
    loaded = {site: data.load(site, Preprocessing(8)) for site in data.sources + data.targets}
    return {site: [len(split) for split in one.splits.values()] for site, one in loaded.items()}


def part(number):
    return "Train" if number < 15 else "val" if number < 17 else "test"


@pytest.mark.parametrize(
    "place",
    [
        lambda d, c, n: f"{d}/{part(n)}/{c}",
        lambda d, c, n: f"{part(n)}/{d}/{c}",
        lambda d, c, n: f"{d}/{c}/{part(n)}",
        lambda d, c, n: f"{part(n)}/{part(n)}/{d}/{c}",
        lambda d, c, n: f"{d}/images/{part(n)}/{c}",
    ],
)
def test_given_splits_are_kept_and_a_target_is_tested_whole(domains, place):
    expected = {"grey": [45, 6], "yellow": [45, 6], "blue": [60], "grey/test": [9]}
    assert sizes(data=rearranged(domains, place), target="Blue") == expected | {"yellow/test": [9]}


def test_a_single_folder_of_classes_is_split(domains):
    found = sizes(data=domains / "grey", clients=2, test_share=0.2)
    assert found == {"grey/0": [18, 6], "grey/1": [18, 6], "test": [12]}


@pytest.mark.parametrize("target", [None, "Testing", "test"])
def test_a_single_folder_with_training_and_testing(domains, target):
    data = rearranged(domains, lambda d, c, n: f"{'Testing' if d == 'blue' else 'Training'}/{c}")
    assert sizes(data=data, target=target) == {"data": [96, 24], "Testing": [60]}


def test_a_class_may_be_called_train(domains):
    data = rearranged(domains, lambda d, c, n: f"{d}/{c.replace('one', 'train')}")
    assert fedcausal_app.inspect(data)["classes"] == ["train", "two", "zero"]


def test_masks_are_neither_images_nor_a_class(domains):
    data = rearranged(domains, lambda d, c, n: f"{c}/{'images' if n % 2 else 'masks'}")
    found = fedcausal_app.inspect(data)
    assert found["domains"] == {"data": dict.fromkeys(CLASSES, 30)}
    assert "are ignored" in found["warnings"][0]


def test_an_unknown_folder_among_splits_is_refused(domains):
    data = rearranged(domains, lambda d, c, n: f"{d}/{part(n).replace('val', 'holdout')}/{c}")
    with pytest.raises(InputError, match="'holdout' beside Train, test"):
        sizes(data=data)


def test_a_class_that_has_only_a_test_folder_does_not_train_on_it(domains):
    data = rearranged(domains, lambda d, c, n: f"{c}/{'test' if c == 'one' or n < 5 else 'train'}")
    assert sizes(data=data) == {"data": [72, 18], "test": [90]}


def test_patients_taken_for_classes_get_a_warning(domains):
    data = rearranged(domains, lambda d, c, n: f"{c}/patient-{c}-{d}")
    assert "have no class in common" in fedcausal_app.inspect(data)["warnings"][0]


def test_a_site_whose_images_have_no_class_stops_the_run(domains):
    data = rearranged(domains, lambda d, c, n: d if (d, c) > ("grey", "z") else f"{d}/{c}")
    with pytest.raises(InputError, match=r"of the [0-9]+ files.*not in a class's folder"):
        sizes(data=data)


@pytest.mark.parametrize(
    ("domain", "name"), [("grey", "ZERO"), ("blue", "Ze_ro "), ("yellow", "Zero")]
)
def test_names_that_differ_only_in_how_they_are_typed_are_one_class(domains, copy, domain, name):
    (copy / domain / "zero").rename(copy / domain / name)
    typed, clean = (fedcausal_app.run(**FOLDER_RUN, data=data) for data in (copy, domains))
    assert (final_hash(typed), typed.result["tests"]) == (final_hash(clean), clean.result["tests"])
    scores = fedcausal_app.load(typed).evaluate(copy / "blue")
    assert scores["accuracy"] == clean.result["tests"]["blue"]["accuracy"]


def test_such_names_side_by_side_are_refused(copy):
    shutil.copytree(copy / "grey/one", copy / "grey/One")
    with pytest.raises(InputError, match="both 'One' and 'one'"):
        fedcausal_app.run(**FOLDER_RUN, data=copy)


@pytest.mark.parametrize("pair", ["1-2 12", "-1 1", "A- A", "A+ A-", "1.5 15", "10 1", "0 00.5"])
def test_names_that_mean_different_things_stay_apart(pair):
    assert len(set(map(name_key, pair.split()))) == 2


def test_too_many_unreadable_files_stop_the_run(copy):
    for path in (*copy.glob("grey/one/0*"), *copy.glob("grey/two/0*")):
        path.rename(path.with_suffix(".cr2")).write_text("from a camera")
    with pytest.raises(InputError, match=r"20 of the 60 files of 'grey'.*convert it"):
        fedcausal_app.run(**FOLDER_RUN, data=copy)
    assert (
        "Skipped 20"
        in fedcausal_app.run(**FOLDER_RUN, data=copy, max_unreadable=0.5).result["warnings"][0]
    )


@pytest.mark.parametrize("batch_size", [1, 2, 500])
def test_a_site_with_a_handful_of_images_trains(domains, batch_size):
    data = rearranged(domains, lambda d, c, n: f"{d}/{c}" if d != "grey" or n == 0 else "")
    settings = {"backbone": "timm:resnet10t", "pretrained": False, "batch_size": batch_size}
    result = fedcausal_app.run(**FOLDER_RUN | settings, data=data).result
    assert sum(result["sites"]["grey"]["counts"]["train"].values()) == 2


def test_too_many_classes_are_refused():
    records = [Record(Path("a.png"), f"c{number}", "a") for number in range(25_001)]
    with pytest.raises(InputError, match="25,001 classes"):
        Collection(records).by_domain()


def test_one_class_is_refused_and_leaves_no_folder(copy):
    for folder in [*copy.glob("*/one"), *copy.glob("*/two")]:
        shutil.rmtree(folder)
    with pytest.raises(InputError, match="only the class 'zero'"):
        fedcausal_app.run(**FOLDER_RUN, data=copy, out="out")
    assert not Path("out").exists()
