"""A comparison that is stopped, damaged or whose data changes under it."""

import json
import shutil
from pathlib import Path

import pytest
from support import FOLDER_RUN, final_hash

import fedcausal_app
from fedcausal_app.datasets.cache import images as cache
from fedcausal_app.engines import pool
from fedcausal_app.experiment import checkpoint

COMMON = FOLDER_RUN | {"method": "fedavg", "out": "out", "rounds": 3}
PRIVATE = {"dp": {"epsilon": 40}, "frozen": True}


@pytest.fixture
def compare(domains):
    data = Path(shutil.copytree(domains, "data"))
    return lambda **changes: fedcausal_app.compare(**COMMON | {"data": data} | changes)


def stop_in_round(number, compare, monkeypatch, **settings):
    save = checkpoint.save_checkpoint

    def failing(folder, run_id, history):
        if history.rounds_done == number:
            raise KeyboardInterrupt
        save(folder, run_id, history)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_checkpoint", failing)
        with pytest.raises(KeyboardInterrupt):
            compare(**settings)
    (run,) = Path("out/runs").iterdir()
    return run


def releases(run):
    return json.loads((run / "checkpoint/privacy.json").read_text())["releases"]


@pytest.mark.parametrize("stopped_in", [1, 2])
def test_an_unwritable_cache_costs_neither_the_run_nor_its_ledger(compare, monkeypatch, stopped_in):
    run = stop_in_round(stopped_in, compare, monkeypatch, **PRIVATE)
    paid = releases(run)
    with monkeypatch.context() as patch:
        Path("a file").touch()
        patch.setenv("FEDCAUSAL_CACHE", "a file")
        assert compare(**PRIVATE).failed == 1
    assert "Cannot write the cache" in Path("out/table.md").read_text()
    assert releases(run) == paid != []

    assert compare(**PRIVATE).failed == 0
    privacy = json.loads((run / "result.json").read_text())["privacy"]
    assert privacy["noise_multipliers"][: len(paid)] == [first for first, _ in paid]
    assert privacy["epsilon"] == pytest.approx(40, abs=1e-6)


@pytest.mark.parametrize("name", ["state.json", "privacy.json"])
def test_a_damaged_private_run_is_never_done_again(compare, monkeypatch, name):
    run = stop_in_round(2, compare, monkeypatch, **PRIVATE)
    (run / "checkpoint" / name).write_text("")
    before = (run / "checkpoint/privacy.json").read_bytes()
    assert compare(**PRIVATE).failed == 1
    assert "A private run is not done again" in Path("out/table.md").read_text()
    assert (run / "checkpoint/privacy.json").read_bytes() == before


def test_a_damaged_run_is_set_aside_whole_and_done_again(compare, monkeypatch):
    run = stop_in_round(2, compare, monkeypatch)
    (run / "checkpoint/round-000001.safetensors").write_text("oops")
    (run / "my notes.txt").write_text("mine")
    assert compare().failed == 0
    assert Path(f"{run}.damaged-1/my notes.txt").read_text() == "mine"
    assert "damaged-1 was damaged. It is set aside" in Path("out/table.md").read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", ""),
        ("result.json", '{"format": 1}'),
        ("rounds.jsonl", ""),
        ("answers.safetensors", ""),
        ("../../comparison.json", ""),
    ],
)
def test_one_damaged_file_stops_no_comparison(compare, name, content):
    def scores(done):
        return [(one["accuracy"], one["status"]) for one in done.records]

    expected = scores(compare(seeds="0,1"))
    run = min(Path("out/runs").iterdir())
    weights = final_hash(run)
    (run / name).write_text(content)
    assert scores(compare(seeds="0,1")) == expected
    assert final_hash(run) == weights
    assert "95% intervals" in Path("out/table.md").read_text()


def swap(first, second):
    Path(first).rename("data/between")
    Path(second).rename(first)
    Path("data/between").rename(second)


@pytest.mark.parametrize("moment", ["between runs", "while it decodes"])
@pytest.mark.parametrize(
    "swapped",
    [("data/blue/one", "data/blue/two"), ("data/grey/one/00.png", "data/blue/two/00.png")],
    ids=["classes", "files"],
)
def test_a_run_on_changed_data_is_not_filed_with_the_others(
    compare, monkeypatch, cold_cache, moment, swapped
):
    def records(done):
        costs = ("seconds", "megabytes")  # messages hold the folder's name
        return [{k: v for k, v in one.items() if not k.startswith(costs)} for one in done.records]

    owner, name = (pool, "attempt") if moment == "between runs" else (cache, "_build")
    original, calls = getattr(owner, name), []

    def while_swapped(*arguments):
        calls.append(arguments)
        if len(calls) != (2 if moment == "between runs" else 3):  # the second run, or the target
            return original(*arguments)
        swap(*swapped)
        try:
            return original(*arguments)
        finally:  # so that a look before and after the run would see nothing
            swap(*swapped)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, while_swapped)
        assert compare(seeds="0,1").failed == 1
    assert "The images changed while the comparison ran" in Path("out/table.md").read_text()
    assert records(compare(seeds="0,1")) == records(compare(seeds="0,1", out="undisturbed"))
