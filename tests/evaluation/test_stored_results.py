"""`RunResult` describes what a run writes, and earlier results are read in that form."""

import json
from pathlib import Path

import pytest
from support import ROOT

from fedcausal_app.errors import DamagedFileError
from fedcausal_app.stored import migrations
from fedcausal_app.stored.result import RunResult, RunSite, read_result


def test_a_result_has_the_keys_of_its_type_and_needs_no_migration(trained):
    written = json.loads((trained.folder / "result.json").read_text())
    assert read_result(trained.folder) == written
    assert written.keys() - RunResult.__optional_keys__ == RunResult.__required_keys__
    assert written["sites"]["blue"].keys() == RunSite.__required_keys__


@pytest.mark.parametrize("name", ["format-1", "format-1-of-0.1"])
def test_an_earlier_result_gains_what_it_lacks_and_keeps_its_figures(name):
    folder = ROOT / "tests" / "compatibility" / name
    written, result = json.loads((folder / "result.json").read_text()), read_result(folder)
    assert all(result[key] == written[key] for key in written.keys() - {"sites"})
    assert (result["tune"], result["forecast"], result["calibrated"]) == ("all", None, None)
    assert result["trained_on"] == ["client-0", "client-1"]
    assert result["sites"]["client-0"].keys() == RunSite.__required_keys__


@pytest.mark.parametrize("damage", [{"sites": []}, {"sites": {"a": {}}}, {"tests": ...}])
def test_a_result_that_is_not_whole_is_damaged(trained, damage):
    result = {key: value for key, value in (trained.result | damage).items() if value is not ...}
    Path("result.json").write_text(json.dumps(result))
    with pytest.raises(DamagedFileError, match=r"result\.json"):
        read_result(Path())


def test_an_earlier_analysis_learns_from_the_result_what_a_site_hid():
    group = {"counts": [10, 0], "hits": [9, 0]}
    analysis = {"validation": group, "tests": {"a": group}}
    migrated = migrations.run_analysis(analysis, {"a": {"count": 14, "accuracy": 9 / 14}})
    assert migrated["tests"]["a"]["scored"] == [14, 5]
    assert migrated["validation"]["scored"] == [10, 1]
    assert "scored" not in group


def test_an_earlier_comparison_gains_titles_and_a_later_one_keeps_its_own():
    tables = [{"title": "t", "grids": [[]]}, {"title": "t", "grids": [[]], "grid_titles": ["own"]}]
    migrated = migrations.comparison_tables({"tables": tables})
    assert [table["grid_titles"] for table in migrated] == [["t: summary"], ["own"]]
