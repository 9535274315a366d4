"""Sites that join and leave, and runs that start from a model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import FOLDER_RUN, QUICK, contents, rounds_of, weights_of

import fedcausal_app
from fedcausal_app import InputError

SMALL = FOLDER_RUN | {"target": None}


def update(run, out="new", **arguments):
    return fedcausal_app.update(run, out=out, progress=False, **arguments)


@pytest.mark.parametrize("kind", ["frozen", "lora", "trained"])
def test_removing_a_site_gives_the_model_of_a_run_that_it_never_joined(kind, domains, clip):
    settings = QUICK | {"backbone": f"open_clip:local-dir:{clip}", "rounds": 1}
    settings = {"frozen": settings, "lora": settings | {"tune": "lora"}, "trained": SMALL}[kind]
    old = fedcausal_app.run(**settings, data=shutil.copytree(domains, "images"), out="old")
    before = contents(old)
    shutil.rmtree("images/yellow")
    new = update(old, remove="Yellow")
    never = fedcausal_app.run(**settings, data="images", out="never")
    assert contents(new.folder / "model") == contents(never.folder / "model")
    assert contents(old) == before
    assert "It holds the data of: blue, grey." in (new.folder / "model/README.md").read_text()


def test_a_site_joins_with_a_short_continuation_and_can_leave_again(domains, succeed):
    settings = SMALL | {"data": domains, "rounds": 8}
    old = fedcausal_app.run(**settings, domains="grey,yellow", out="old")
    succeed("update", "old", "--add", "blue", "--out", "new")
    new, whole = fedcausal_app.resume("new", progress=False), fedcausal_app.run(**settings)
    assert (new.result["rounds"], new.result["trained_on"]) == (4, ["blue", "grey", "yellow"])
    assert new.result["validation"]["accuracy"] >= whole.result["validation"]["accuracy"] - 0.03
    again = fedcausal_app.run(config="new/config.yaml", out="again", progress=False)
    assert again.result["final_weights_sha256"] == new.result["final_weights_sha256"]
    left = update(new, "left", remove="blue")
    assert left.result["selected_weights_sha256"] == old.result["selected_weights_sha256"]


def test_an_update_keeps_an_extension_and_an_unrelated_start(domains):
    settings = SMALL | {"data": domains, "rounds": 1}
    other = shutil.copytree(domains / "blue", "other/red").partition("/")[0]
    settings["start_from"] = fedcausal_app.run(**settings | {"data": other, "clients": 1})
    old = fedcausal_app.run(**settings, domains="grey,yellow")
    fedcausal_app.resume(old, rounds=3, progress=False)
    left = update(update(old, "joined", add="blue"), remove="blue")
    assert (left.result["rounds"], left.result["trained_on"]) == (3, ["grey", "red", "yellow"])


def test_a_target_that_the_start_has_seen_is_not_passed_off_as_unseen(trained, domains):
    settings = FOLDER_RUN | {"target": "grey", "data": domains, "start_from": trained}
    for is_dry in (True, False):
        with pytest.raises(InputError, match="was trained on 'grey'"):
            fedcausal_app.run(**settings, dry_run=is_dry)
    swapped = update(trained, add="blue", target="grey")
    assert swapped.result["trained_on"] == ["blue", "yellow"]


def test_a_joining_site_is_the_only_one_to_encode(on_clip, cold_cache):
    old = on_clip(domains="grey,yellow", target=None, out="old")
    cached = contents(cold_cache)
    new = update(old, add="blue")
    assert cached.items() < contents(cold_cache).items()
    assert new.result["trained_on"] == ["blue", "grey", "yellow"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "--add or --remove"),
        ({"remove": "gray"}, "'grey'"),
        ({"add": "green"}, "site 'green'"),
        ({"add": "grey"}, "already trains"),
        ({"remove": "grey", "tune": "lora"}, "cannot change 'tune'"),
        ({"remove": "grey", "start_from": "old"}, "cannot change 'start-from'"),
        ({"remove": "grey,yellow"}, "no site would train"),
    ],
)
def test_an_update_that_makes_no_sense_is_refused(trained, arguments, message):
    with pytest.raises(InputError, match=message):
        update(trained, **arguments)
    assert not Path("new").exists()


def test_another_method_starts_from_a_models_weights_by_class_name(domains):
    settings = FOLDER_RUN | {"method": "fedavg", "rounds": 8}
    old = fedcausal_app.run(**settings, data=domains)
    for folder in Path(shutil.copytree(domains, "fewer")).glob("*/one"):
        shutil.rmtree(folder)
    settings |= {"method": "fedprox", "data": "fewer", "start_from": old.folder / "model"}
    start = fedcausal_app.run(**settings | {"rounds": 0})
    for name, array in weights_of(old).items():
        expected = array[1:] if name.startswith("head.") else array
        np.testing.assert_array_equal(weights_of(start)[name], expected)
    warm, cold = (
        rounds_of(fedcausal_app.run(**settings | {"rounds": 1} | own))[-1]["validation"]["loss"]
        for own in ({}, {"start_from": None})
    )
    assert warm < cold / 2
    with pytest.raises(InputError, match=r"does not fit this run's\. It has backbone=mlp"):
        fedcausal_app.run(**settings | {"backbone": "cnn"})


def test_a_run_starts_from_the_checkpoint_of_one_that_did_not_finish(trained, domains):
    unfinished = Path(shutil.copytree(trained.folder, "unfinished"))
    shutil.rmtree(unfinished / "model")
    (unfinished / "result.json").unlink()
    settings = FOLDER_RUN | {"data": domains, "start_from": unfinished, "rounds": 0}
    result = fedcausal_app.run(**settings).result
    assert result["selected_weights_sha256"] == trained.result["selected_weights_sha256"]
    with pytest.raises(InputError, match="was trained on 'grey'"):
        fedcausal_app.run(**settings | {"target": "grey"})


def test_an_update_vets_the_interventions_again_if_the_old_ones_do_not_fit(on_clip):
    old = on_clip(method="fedcausal", domains="grey,yellow", target=None, out="old")
    assert "stain" in old.result["interventions"]
    kept = update(old, add="blue", preserve="colour").result["interventions"]
    assert "blur" in kept
    assert "stain" not in kept
