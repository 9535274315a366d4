import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import FOLDER_RUN, call_main, final_hash

import fedcausal_app


@pytest.fixture
def leaky(domains):
    data = Path(shutil.copytree(domains, "data"))
    for path in sorted(data.glob("grey/one/*"))[:7]:  # the same pixels in another format
        Image.open(path).save(data / "blue/one" / f"copy-{path.stem}.bmp")
    shutil.copy(data / "yellow/two/00.png", data / "yellow/zero/mislabelled.png")
    shutil.rmtree(data / "yellow/one")
    (data / "grey/two/cut.jpg").write_bytes(b"\xff\xd8")
    return data


def test_inspect(leaky, capsys, monkeypatch):
    status, output, _ = call_main(capsys, monkeypatch, "inspect", leaky, "--json")
    found = json.loads(output)
    assert (status, found["format"]) == (0, 1)
    assert found["domains"] == {
        "blue": {"one": 27, "two": 20, "zero": 20},
        "grey": {"one": 20, "two": 20, "zero": 20},
        "yellow": {"two": 20, "zero": 21},
    }
    assert (found["missing"], found["imbalance"]["blue"]) == ({"yellow": ["one"]}, 27 / 20)
    assert [Path(one["path"]).name for one in found["skipped"]] == ["cut.jpg"]
    duplicates = found["duplicates"]
    assert duplicates["shared"][0] == {
        "images_of": "blue",
        "also_in": "grey",
        "count": 7,
        "total": 67,
    }
    assert duplicates["repeats"] == {"yellow": 1}
    assert [list(one) for one in duplicates["conflicts"]] == [["two", "zero"]]
    output = call_main(capsys, monkeypatch, "inspect", leaky)[1]
    assert "7 of the 67 images of blue also appear in grey." in output
    assert "yellow lacks one." in output


def test_a_test_leaves_out_copies_of_the_sources_images(leaky, capsys):
    kept = fedcausal_app.run(**FOLDER_RUN | {"progress": True}, data=leaky).result
    assert "7 of the 67 images of 'blue' also appear in a source" in kept["warnings"][1]
    assert "copy-00.bmp is a copy of" in capsys.readouterr().out
    (leaky / "yellow/zero/mislabelled.png").unlink()
    kept, dropped = (
        fedcausal_app.run(**FOLDER_RUN, data=leaky, duplicates=rule) for rule in ("keep", "drop")
    )
    assert final_hash(kept) == final_hash(dropped)  # a target never decides what trains
    tests = [run.result["tests"]["blue"] for run in (kept, dropped)]
    assert [test["count"] for test in tests] == [60, 60]
    assert tests[0]["novel_accuracy"] == tests[0]["accuracy"] == tests[1]["accuracy"]


def test_dropping_removes_a_sources_repeats(leaky):
    counts = fedcausal_app.run(**FOLDER_RUN, data=leaky, duplicates="drop").result["sites"][
        "yellow"
    ]["counts"]
    assert sum(sum(split.values()) for split in counts.values()) == 40
