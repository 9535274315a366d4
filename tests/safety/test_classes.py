"""The sites agree on their classes, whatever words they use, or the run stops."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import (
    CLASSES,
    FOLDER_RUN,
    SITES,
    Profiled,
    call_main,
    contents,
    final_hash,
    run_on_grid,
)

import fedcausal_app
from fedcausal_app import InputError

RUN = FOLDER_RUN | {"method": "fedavg", "data": "set"}
FLAGS = [f"--set={key}={value}" for key, value in RUN.items() if key != "progress"]
SPANISH = {"one": "uno", "two": "dos", "zero": "cero"}
TO_ENGLISH = {word: name for name, word in SPANISH.items()}


@pytest.fixture
def rename(domains):
    shutil.copytree(domains, "set")

    def rename(site, **words):
        for name, word in words.items():
            Path("set", site, name).rename(Path("set", site, word))

    return rename


def test_own_words_give_the_model_of_the_agreed_ones(rename, domains):
    rename("grey", one="1st", two="2nd", zero="3rd")
    rename("blue", **SPANISH)
    run = fedcausal_app.run(**RUN, labels=TO_ENGLISH | {"1st": "one", "2nd": "two", "3rd": "zero"})
    clean = fedcausal_app.run(**RUN | {"data": domains})
    assert (run.result["classes"], final_hash(run)) == (CLASSES, final_hash(clean))
    found = fedcausal_app.evaluate(run, "set/blue", labels=TO_ENGLISH)
    assert found["accuracy"] == clean.result["tests"]["blue"]["accuracy"]


def test_several_words_may_share_a_class(rename):
    result = fedcausal_app.run(**RUN, labels={"two": "one"}).result
    assert result["sites"]["blue"]["counts"] == {"blue": {"one": 40, "zero": 20}}


@pytest.mark.parametrize(
    ("site", "words", "message"),
    [
        ("grey", SPANISH, "have no class in common.* --set labels"),
        ("grey", {"zero": "zeroo"}, "nearly the same.* --set labels.zero"),
        ("blue", {"two": "dos"}, "'blue' has labels that are none of .* --set labels.dos="),
    ],
)
def test_words_that_do_not_agree_stop_the_run(rename, site, words, message):
    rename(site, **words)
    with pytest.raises(InputError, match=message):
        fedcausal_app.run(**RUN, out="out")
    assert not Path("out").exists()


def test_the_line_in_the_message_settles_it(rename, capsys, monkeypatch, succeed):
    rename("blue", zero="zero s")
    status, _, errors = call_main(capsys, monkeypatch, "run", *FLAGS)
    assert status == 2
    succeed("run", *FLAGS, *shlex.split(re.search(r"--set '.*?'", " ".join(errors.split()))[0]))


def test_evaluate_drops_no_unknown_class_unless_it_is_told_to(rename, trained):
    rename("blue", two="dos")
    with pytest.raises(InputError, match=r"labels\.dos="):
        fedcausal_app.evaluate(trained, "set/blue")
    assert fedcausal_app.evaluate(trained, "set/blue", labels={"dos": "ignore"})["count"] == 40


def test_a_class_that_lost_all_of_its_files_stops_the_run(rename):
    Path("set/grey/rare").mkdir()
    Path("set/grey/rare/1.png").write_text("no picture")
    with pytest.raises(InputError, match=r"labels\.rare=ignore"):
        fedcausal_app.run(**RUN)
    assert fedcausal_app.run(**RUN, labels={"rare": "ignore"}).result["classes"] == CLASSES


def test_a_deployed_site_maps_its_words_and_sends_none_of_them(rename):
    rename("grey", **SPANISH)
    grid = Profiled(Path("set").absolute(), grey={"labels": TO_ENGLISH})
    run, _ = run_on_grid(grid, **FOLDER_RUN, out="out")
    assert (run.result["classes"], tuple(run.result["sites"])) == (CLASSES, SITES)
    assert ("zero" in grid.text(), "cero" in grid.text()) == (True, False)


@pytest.mark.parametrize("classes", [CLASSES, []], ids=["agreed", "none"])
def test_patients_folders_never_become_classes_at_another_site(rename, classes):
    for number, name in enumerate(CLASSES):
        Path(f"set/grey/SMITH{number}").mkdir()
        Path("set/grey", name).rename(f"set/grey/SMITH{number}/{name}")
    grid = Profiled(Path("set").absolute(), grey={"classes": classes})
    with pytest.raises(InputError, match="agreed classes") as stopped:
        run_on_grid(grid, **FOLDER_RUN, out="out")
    assert "SMITH" not in f"{stopped.value} {grid.text()} {contents('out')}"
