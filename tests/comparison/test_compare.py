import csv
import json
import shutil
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from support import FOLDER_RUN, QUICK, call_main, final_hash, rounds_of

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.events import listening
from fedcausal_app.comparison.folders import RunFolders
from fedcausal_app.comparison.listing import DataListing
from fedcausal_app.comparison.plan import plan_table
from fedcausal_app.comparison.published import published_figures, shipped_recipes
from fedcausal_app.comparison.recipe import overridden, parse_recipe, read_recipes
from fedcausal_app.evaluation.tables import ALL
from fedcausal_app.settings.files import shipped

COMMON = {key: value for key, value in FOLDER_RUN.items() if key not in ("method", "target")}


@pytest.fixture
def compare(domains):
    common = COMMON | {"data": domains, "methods": "fedavg", "target": "blue", "out": "out"}
    return lambda **changes: fedcausal_app.compare(**common | changes)


def results(pattern="*"):
    return [
        json.loads(p.read_text()) for p in sorted(Path("out/runs").glob(f"{pattern}/result.json"))
    ]


def record(comparison, method, test=ALL):
    (found,) = (one for one in comparison.records if (one["method"], one["test"]) == (method, test))
    return found


def test_the_tables_hold_the_mean_and_deviation_of_ordinary_runs(compare, domains):
    done = compare(methods="fedavg,feduni+fedomg", target="each", seeds=[0, 1], rounds=1)
    assert len(results()) == 2 * 3 * 2
    alone = fedcausal_app.run(
        **FOLDER_RUN | {"method": "fedavg", "rounds": 1}, data=domains, seed=1
    )
    assert final_hash(next(Path("out/runs").glob("fedavg-*-blue-seed1-*"))) == final_hash(alone)

    for metric in ("accuracy", "balanced_accuracy", "macro_f1", "auc"):
        by_seed = [
            fmean(t[metric] for r in results(f"fedavg-*seed{seed}*") for t in r["tests"].values())
            for seed in (0, 1)
        ]
        found = record(done, "fedavg")
        assert (found[metric], found[f"{metric}_std"]) == pytest.approx(
            (fmean(by_seed), stdev(by_seed))
        )
    runs = results("fedavg-*")
    lows = [
        min(t["accuracy"] for r in runs if r["seed"] == s for t in r["tests"].values())
        for s in (0, 1)
    ]
    assert found["ood_worst"] == pytest.approx(fmean(lows))
    assert found["id_average"] == pytest.approx(fmean(r["validation"]["accuracy"] for r in runs))
    assert found["megabytes"] == pytest.approx(
        sum(rounds_of(alone)[0]["bytes"].values()) / 1e6, 0.01
    )

    blue = [r["tests"]["blue"]["accuracy"] for r in results("fedavg-*-blue-*")]
    cell = f"{100 * fmean(blue):.1f} ± {100 * stdev(blue):.1f}"
    assert f"| fedavg | {cell} |" in Path("out/table.md").read_text()
    assert f"fedavg & {cell} &".replace("±", r"$\pm$") in Path("out/table.tex").read_text()
    with open("out/table.csv") as file:
        first = next(csv.DictReader(file))
    assert (first["test"], float(first["accuracy"])) == (
        "blue",
        pytest.approx(fmean(blue), abs=1e-6),
    )


def test_a_benchmarks_id_tests_are_those_within_the_sources_range(compare):
    done = compare(data="colored-digits", target="each", clients=3, test_p="0,0.8,0.9,1")
    tests, found = results()[0]["tests"], record(done, "fedavg")
    for span, names in (("id", ["p=0.9", "p=1.0"]), ("ood", ["p=0.0", "p=0.8"])):
        assert found[f"{span}_average"] == fmean(tests[name]["accuracy"] for name in names)
        assert found[f"{span}_worst"] == min(tests[name]["worst_accuracy"] for name in names)


def test_a_sources_own_test_is_in_distribution(compare):
    done = compare(test_share=0.2)
    tests, found = results()[0]["tests"], record(done, "fedavg")
    assert found["id_average"] == fmean(
        tests[f"{name}/test"]["accuracy"] for name in ("grey", "yellow")
    )
    assert found["accuracy"] == found["ood_average"] == tests["blue"]["accuracy"]


def test_a_second_call_does_only_what_is_missing(compare, domains):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in Path("out/runs").glob("*/result.json")}

    copy = Path(shutil.copytree(domains, "copy"))
    compare(data=copy, seeds="0,1")
    before = stamps()
    interrupted = max(before)
    interrupted.unlink()
    compare(data=copy, seeds="0,1,2", fedprox={"mu": 1})  # another method's key changes nothing
    after = stamps()
    assert len(after) == 3
    assert [path for path in before if before[path] != after[path]] == [interrupted]

    Image.new("RGB", (9, 9)).save(copy / "grey/one/00.png")
    compare(data=copy)
    assert len(stamps()) == 4


@pytest.mark.parametrize(("tune_on", "runs"), [("all-seeds", 12), ("first-seed", 8)])
def test_the_grid_is_picked_on_source_validation_alone(compare, domains, tune_on, runs):
    grid = {"lr": [1e-7, 0.01], "fedprox.mu": [0, 1]}
    options = {"methods": "fedavg,fedprox", "seeds": "0,1", "lr": None, "tune_on": tune_on}
    done = compare(**options, grid=grid)
    assert len(results()) == runs
    assert record(done, "fedavg")["chosen"] == "lr=0.01"
    assert record(done, "fedprox")["chosen"].startswith("lr=0.01 fedprox.mu=")

    # With its classes swapped the target prefers the worst model, and must not be heard.
    swapped = Path(shutil.copytree(domains, "swapped"))
    for old, new in (("one", "x"), ("two", "one"), ("zero", "two"), ("x", "zero")):
        (swapped / "blue" / old).rename(swapped / "blue" / new)
    again = record(compare(**options | {"methods": "fedavg"}, grid=grid, data=swapped), "fedavg")
    assert (again["chosen"], again["accuracy"] < 0.2) == ("lr=0.01", True)


@pytest.mark.parametrize(("by", "share"), [("accuracy", 0), ("minority", 0.5)])
def test_select_by_picks_the_round_and_the_grids_point(by, share):
    def score(validation):
        return (1 - share) * validation["accuracy"] + share * validation["minority_accuracy"]

    settings = QUICK | {"clients": 3, "rounds": 4, "select_by": by, "fedcausal": {"penalty": 3}}
    grid = {"fedcausal.weight": [0, 1]}
    done = fedcausal_app.compare(**settings, methods="fedcausal", grid=grid, out="out")
    by_weight = {}
    for folder, result in zip(sorted(Path("out/runs").iterdir()), results(), strict=True):
        scores = [score(one["validation"]) for one in rounds_of(folder)]
        assert score(result["validation"]) == pytest.approx(max(scores))
        by_weight[result["choices"]["weight"]] = max(scores)
    best = max(by_weight, key=by_weight.get)
    assert best == (by == "minority")  # without colour, accuracy falls and the minority's rises
    assert record(done, "fedcausal")["chosen"] == f"fedcausal.weight={best:g}"


@pytest.mark.parametrize("data", ["images", "pacs"])
def test_selecting_by_the_minority_needs_a_marked_shortcut(data):
    with pytest.raises(InputError, match="marks its shortcut"):
        fedcausal_app.compare(methods="fedavg", data=data, select_by="minority", out="out")


def test_a_sweep_gives_rows_and_pairs_are_held_out_together(compare):
    done = compare(target=["blue+grey", "blue+yellow"], sweep=["rounds=1,2"], rounds=None)
    assert {one["method"] for one in done.records} == {"fedavg, rounds=1", "fedavg, rounds=2"}
    assert {"blue (blue+grey)", "blue (blue+yellow)"} < {one["test"] for one in done.records}


def test_a_swept_value_may_be_a_list(compare):
    sweep = {"clients_per_domain": [[1, 2], (2, 2)], "rounds": range(1, 2)}
    done = compare(sweep=sweep, rounds=None, seeds=np.arange(1))
    assert {one["method"] for one in done.records} == {
        f"fedavg, clients-per-domain={counts} rounds=1" for counts in ("1,2", "2,2")
    }
    assert sorted(len(result["sites"]) for result in results()) == [4, 5]


def test_omp_num_threads_limits_a_runs_threads(compare, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    compare(profile=None)
    assert results()[0]["sites"]["grey"]["threads"] == 3


def test_a_failed_run_ends_no_other_and_shows_as_failed(capsys, monkeypatch):
    status, _, errors = call_main(
        *(capsys, monkeypatch, "compare", "--methods", "user_methods:Crash,fedavg", "--rounds", 2),
        *("--clients", 3, "--engine", "inline", "--out", "out", "--set", "quorum=1"),
    )
    assert (status, errors) == (1, "Error: 1 run failed. The same command tries again.\n")
    table = Path("out/table.md").read_text()
    assert "| user_methods:Crash | failed |" in table
    assert "the scanner caught fire" in table
    assert [result["method"] for result in results()] == ["fedavg"]


def test_users_text_stays_text(compare, domains):
    copy, name = Path(shutil.copytree(domains, "copy")), "=a|b_&<i>%"
    (copy / "blue").rename(copy / name)
    compare(data=copy, target=name)
    assert r"| =a\|b\_\&\<i\>% |" in Path("out/table.md").read_text()
    assert r"=a\textbar{}b\_\&\textless{}i\textgreater{}\%" in Path("out/table.tex").read_text()
    assert f",'{name}," in Path("out/table.csv").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": None}, "Say what to compare"),
        ({"methods": "fedavg,fedprx"}, "Did you mean 'fedprox'"),
        ({"target": "bleu"}, "Did you mean 'blue'"),
        ({"seeds": "0,x"}, "Bad value 'x' for 'seed'"),
        ({"grid": "lr=1,2"}, "given twice"),
        ({"grid": "momentum=0.5,7"}, "Bad value '7' for 'momentum'"),
        ({"grid": "momentun=0.5,0.7"}, "Did you mean 'momentum'"),
        ({"grid": "validation-share=0.1,0.2"}, "Use --sweep"),
        ({"sweep": "seed=1,2"}, "Use --seeds"),
        ({"recipe": "feduni-table-9"}, "Unknown recipe"),
        ({"data": "office-31"}, "Office-31 is not in"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(compare, changes, message):
    with pytest.raises(InputError, match=message):
        compare(**changes)
    assert not Path("out").exists()


def test_it_overwrites_no_strangers_table_and_shares_no_folder(compare):
    Path("out").mkdir()
    Path("out/table.md").write_text("mine")
    with pytest.raises(InputError, match=r"holds a table\.md"):
        compare()
    Path("out/table.md").unlink()
    with FileLock("out/.lock"), pytest.raises(InputError, match="Another comparison"):
        compare()


def test_a_dry_run_lists_runs_missing_data_and_cost(capsys, monkeypatch):
    Path("mine.yaml").write_text(
        "methods: fedavg, feduni\nseeds: [0, 1]\n"
        "tables:\n  - settings: {data: colored-digits}\n  - settings: {data: cmnist}\n"
    )
    arguments = "compare", "--recipe", "mine.yaml", "--dry-run", "--out", "out"
    status, output, _ = call_main(capsys, monkeypatch, *arguments)
    assert status == 0
    for part in (
        "feduni-cmnist-seed1",
        "MNIST is not in",
        "8 of 8 runs to do: roughly 0:",
        "of 4 is",
    ):
        assert part in output
    assert not Path("out").exists()


@pytest.mark.parametrize("name", shipped("recipe"))
def test_each_recipe_plans_and_finds_its_own_published_figures(name):
    for recipe in read_recipes(name):
        assert recipe.seeds
        table = plan_table(
            recipe.model_copy(update={"seeds": ("0",)}), RunFolders(Path("out")), DataListing(True)
        )
        rows = {row.label: row for row in table.rows}
        assert rows
        for label, printed in recipe.published.rows.items():
            found = sorted(published_figures(rows[label], [recipe]).values())
            np.testing.assert_allclose(found, sorted(v / 100 for v in printed if v is not None))


def test_published_figures_stand_only_beside_the_papers_protocol():
    def found(**settings):
        settings = {"data": "pacs", "preset": "paper"} | settings
        recipe = parse_recipe({"methods": "feduni", "targets": "sketch", "settings": settings})
        return published_figures(
            plan_table(recipe, RunFolders(Path("out")), DataListing(True)).rows[0],
            shipped_recipes(),
        )

    assert found() == found(profile="cpu") == {("sketch", "accuracy"): pytest.approx(0.7604)}
    assert found(rounds=3) == found(preset="cpu") == found(**{"feduni.beta": 2}) == {}


def test_a_folder_with_another_benchmarks_name_is_not_remarked_on(domains):
    shutil.copytree(domains, "digits")
    recipe = parse_recipe({"methods": "feduni", "targets": "sketch", "settings": {"data": "pacs"}})
    row, events = plan_table(recipe, RunFolders(Path("out")), DataListing(True)).rows[0], []
    with listening(events.append):
        published_figures(row, shipped_recipes())
    assert events == []


def test_a_recipes_published_figures_get_their_own_column(domains):
    settings = {key: value for key, value in COMMON.items() if key != "progress"}
    recipe = {
        "methods": ["fedavg", {"name": "gentle", "method": "fedavg", "lr": 1e-4}],
        "targets": ["blue"],
        "settings": settings | {"data": str(domains)},
        "published": {"columns": ["blue"], "rows": {"gentle": [12.34]}},
    }
    Path("mine.yaml").write_text(json.dumps(recipe))
    for changes, is_shown in (({}, True), ({"rounds": 1}, False)):
        fedcausal_app.compare(recipe="mine.yaml", methods="gentle", out="out", **changes)
        table = Path("out/table.md").read_text()
        assert ("| blue, published |" in table, "| 12.34 |" in table) == (is_shown, is_shown)


def test_flags_override_a_recipe():
    (recipe,) = read_recipes("caufed-clip-clients")
    merged = overridden(recipe, parse_recipe({"seeds": "5", "settings": {"clients": 4}}))
    assert (merged.seeds, merged.sweep, merged.settings["clients"]) == (("5",), {}, 4)


@pytest.mark.parametrize(("named", "is_warned"), [({}, True), ({"backbone": "mlp"}, False)])
def test_it_warns_if_the_methods_default_backbones_differ(
    named, is_warned, domains, clip, monkeypatch
):
    monkeypatch.setattr("fedcausal_app.planning.defaults.SIGLIP", f"open_clip:local-dir:{clip}")
    monkeypatch.setattr("fedcausal_app.planning.defaults.RESNET", "mlp")
    rows = ["zero-shot", {"name": "plain", "method": "fedavg", "image-size": 8} | named]
    Path("two.yaml").write_text(json.dumps({"format": 1, "methods": rows}))
    done = fedcausal_app.compare(recipe="two.yaml", data=domains, out="out", **QUICK)
    assert ("default backbones differ" in Path(done, "table.md").read_text()) == is_warned
