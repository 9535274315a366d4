"""`inspect` leads with a verdict, and ends in something to do."""

import shutil
from pathlib import Path

import pytest
from support import FOLDER_RUN, final_hash, noise, save_image

import fedcausal_app
from fedcausal_app import InputError, inspect
from fedcausal_app.deployment.site.profile import read_profile


def write_sites():
    for n in range(40):
        save_image(f"set/{['blue', 'grey'][n // 20]}/{['cat', 'dog'][n % 2]}/{n}.png", noise(n))


def test_it_says_when_all_is_well(succeed):
    write_sites()
    assert succeed("inspect", "set").startswith("Ready. All is well.")


def spoil(how):
    match how:
        case "another word":
            Path("set/blue/dog").rename("set/blue/Hund")
        case "a class of broken files":
            for path in Path("set/grey/dog").iterdir():
                path.write_text("no image")
        case "one class":
            for site in ("blue", "grey"):
                shutil.rmtree(f"set/{site}/dog")
        case "a site of one image":
            save_image("set/tiny/cat/1.png", noise(99))
        case "too many broken files":
            for n in range(9):
                Path(f"set/grey/cat/broken{n}.png").write_text("no image")


@pytest.mark.parametrize(
    "how",
    [
        "another word",
        "a class of broken files",
        "one class",
        "a site of one image",
        "too many broken files",
    ],
)
def test_it_finds_what_a_run_would_refuse(how):
    write_sites()
    spoil(how)
    found = inspect("set", target="blue")
    assert (found["verdict"]["ready"], found["findings"][0]["level"]) == (False, "blocks")
    with pytest.raises(InputError):
        fedcausal_app.run(**FOLDER_RUN, data="set")


def test_a_messy_folders_page_orders_its_findings_and_lists_and_shows_them_all():
    write_sites()
    for n in range(0, 30, 2):
        shutil.copy(
            next(Path("set").glob(f"*/cat/{n}.png")),
            f"set/{['blue', 'grey'][n // 20]}/cat/copy{n}.png",
        )
    shutil.copy("set/blue/dog/1.png", "set/blue/cat/wrong.png")
    Path("set/west/cat").mkdir(parents=True)
    Path("set/blue/cow").mkdir()
    found = inspect("set", html="page.html")
    assert found["verdict"]["ready"]
    assert [each["level"] for each in found["findings"]] == ["harms", "harms", "minor"]
    assert "several labels" in found["findings"][0]["what"]
    assert found["empty"] == {"sites": ["west"], "classes": ["cow"]}
    page = Path("page.html").read_text()
    assert page.index('alt="' + str(Path("set/blue/cat/wrong.png").absolute())) < page.index(
        "Counts</h2>"
    )
    assert all(f"copy{n}.png" in page for n in range(0, 30, 2))
    assert "<th>west</th>" in page
    assert "<th>cow</th>" in page


def test_what_it_saves_serves_a_run_and_a_profile():
    write_sites()
    rows = [f"{p.stem},{p.parent.name[0]},{p.parts[1]}" for p in Path("set").glob("*/*/*")]
    Path("list.csv").write_text("\n".join(["Nr,Befund,hospital", *rows]))
    given = {"columns": {"label": "Befund"}, "labels": {"c": "cat", "d": "dog"}}
    inspect("list.csv", save="saved.yaml", **given)
    saved = fedcausal_app.run(**FOLDER_RUN, config="saved.yaml")
    assert final_hash(saved) == final_hash(
        fedcausal_app.run(**FOLDER_RUN, data="list.csv", **given)
    )
    Path("site.yaml").write_text("name: north\n" + Path("saved.yaml").read_text())
    profile = read_profile("site.yaml")
    assert (profile.columns.path, profile.classes) == ("Nr", ("cat", "dog"))
    with pytest.raises(InputError, match="--save"):
        inspect("list.csv", save="list.csv", overwrite=True, **given)
