"""Each source alone, all sources as one, and what federating gains over the first."""

import csv
import json
import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from support import FOLDER_RUN, final_hash, weights_of

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data
from fedcausal_app.experiment import checkpoint
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.report.charts import Chart

COMMON = {key: value for key, value in FOLDER_RUN.items() if key != "method"}


@pytest.fixture
def run(domains):
    return lambda **settings: fedcausal_app.run(**COMMON | {"data": domains} | settings)


@pytest.fixture(autouse=True)
def _without_drawing(monkeypatch):
    monkeypatch.setattr(Chart, "render", lambda chart: {"svg": b""})


def test_local_is_a_run_for_each_source_that_no_other_took_part_in(run, domains):
    local = run(method="local", report=True)
    result = local.result
    assert (result["method"], list(result["alone"])) == ("local", ["grey", "yellow"])
    for site, own in result["alone"].items():
        by_itself = run(method="fedcausal", domains=[site, "blue"])
        assert final_hash(local.folder / "alone" / site) == final_hash(by_itself)
        assert own["tests"] == by_itself.result["tests"]
    losses = [own["tests"]["blue"]["loss"] for own in result["alone"].values()]
    assert (result["tests"]["blue"]["loss"], result["tests"]["blue"]["count"]) == (
        fmean(losses),
        60,
    )
    assert "grey alone: test blue" in (local.folder / "report.html").read_text()
    with pytest.raises(InputError, match=r"a model for each site\. Give one, such as .*grey"):
        fedcausal_app.load(local)
    assert fedcausal_app.load(local.folder / "alone/grey").evaluate(domains / "blue")["count"] == 60


def test_a_source_that_lacks_a_class_is_still_tested_on_it(run, domains):
    uneven = Path(shutil.copytree(domains, "uneven"))
    shutil.rmtree(uneven / "grey" / "one")
    result = run(method="local", data=uneven).result
    test = result["alone"]["grey"]["tests"]["blue"]
    assert (test["count"], test["accuracy"] < 0.7) == (60, True)
    assert "grey has no training image of the class 'one'." in result["warnings"]


def test_local_resumes_and_extends(run, monkeypatch):
    save = checkpoint.save_checkpoint

    def failing(folder, run_id, history):
        if "yellow" in folder.parts and history.rounds_done == 2:
            raise KeyboardInterrupt
        save(folder, run_id, history)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_checkpoint", failing)
        with pytest.raises(KeyboardInterrupt):
            run(method="local", base_method="feduni", out="stopped")
    for rounds in (2, 3):
        resumed = fedcausal_app.resume("stopped", rounds=rounds, progress=False)
        whole = run(method="local", base_method="feduni", rounds=rounds)
        assert final_hash(resumed) == final_hash(whole)
    with pytest.raises(InputError, match="has done 3 rounds already"):
        fedcausal_app.resume("stopped", rounds=2, progress=False)


@pytest.mark.parametrize("data", ["uneven", "colored-digits"])
def test_pooled_has_the_federations_very_images_on_each_side(domains, data):
    shutil.rmtree(Path(shutil.copytree(domains, "uneven"), "grey", "one"))

    def images(method, split):
        opened, found = open_data(resolve({"method": method, "data": data, "clients": 3})), []
        for site in opened.sources:
            loaded = opened.load(site, Preprocessing(8))
            pairs = zip(loaded.splits[split].inputs(slice(None)), loaded.splits[split].labels)  # noqa: B905
            found += [(pixels.tobytes(), loaded.classes[label]) for pixels, label in pairs]
        return len(opened.sources), sorted(found)

    for split in ("train", "validation"):
        assert images("pooled", split) == (1, images("fedavg", split)[1])


def test_pooled_solves_the_same_ridge_as_the_federation(on_clip):
    federated = weights_of(on_clip(method="fed3r", fed3r={"lambda": 1}))
    pooled = on_clip(method="pooled", base_method="fed3r", fed3r={"lambda": 1})
    assert list(pooled.result["sites"]) == ["blue", "pooled"]
    np.testing.assert_allclose(
        weights_of(pooled)["head.weight"], federated["head.weight"], atol=1e-5
    )
    assert len(fedcausal_app.load(pooled).classes) == 3


def test_pooled_takes_as_many_steps_as_all_sites_together_and_resumes(run):
    settings = {"method": "pooled", "base_method": "user_methods:CountSteps", "clients": 4}
    pooled = fedcausal_app.resume(run(**settings, rounds=1), rounds=2, progress=False)
    assert final_hash(pooled) == final_hash(run(**settings))
    last = json.loads((pooled.folder / "rounds.jsonl").read_text().splitlines()[-1])
    assert last["sites"]["pooled"]["train"]["step"] == fmean(range(4 * 3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "pooled", "engine": "hospitals"}, "all images on one machine"),
        ({"method": "local", "secure_aggregation": True}, "no federation to protect"),
        ({"method": "pooled", "dp": {"epsilon": 1}}, "no federation to protect"),
        ({"method": "local", "base_method": "pooled"}, "Name one that trains"),
        ({"method": "locl"}, "Did you mean 'local'"),
        ({"alone": "blue"}, "Unknown source 'blue'"),
    ],
)
def test_what_makes_no_sense_is_refused(run, settings, message):
    with pytest.raises(InputError, match=message):
        run(**settings)


@pytest.mark.parametrize("test_share", [0, 0.2])
def test_a_comparison_gives_each_sites_gain_at_home_and_at_the_unseen_site(domains, test_share):
    settings = COMMON | {"data": domains, "test_share": test_share, "report": True, "lr": 1e-3}
    done = fedcausal_app.compare(**settings, methods="fedavg,local,pooled", out="out")
    (fedavg,), (local,) = (list(Path("out/runs").glob(f"{name}-*")) for name in ("fedavg", "local"))
    together, alone = (json.loads((one / "result.json").read_text()) for one in (fedavg, local))
    gains = {(one["method"], one["site"], one["images"]): one for one in done.gains}
    assert len(gains) == 2 * 2 * 2

    kept = (fedavg / "rounds.jsonl").read_text().splitlines()[together["selected_round"] - 1]
    for site, own in alone["alone"].items():
        at_home = json.loads(kept)["sites"][site]["validation"], own["validation"]
        if test_share:
            at_home = together["tests"][f"{site}/test"], own["tests"][f"{site}/test"]
        unseen = together["tests"]["blue"], own["tests"]["blue"]
        for images, (first, second) in (("own", at_home), ("unseen", unseen)):
            gain = gains["fedavg", site, images]["gain"]
            assert gain["value"] == pytest.approx(first["accuracy"] - second["accuracy"])
            assert gain["low"] < gain["value"] < gain["high"]
    for name in ("table.md", "report.html"):
        assert "was federating worth it?" in Path("out", name).read_text()
        assert "Against pooled" in Path("out", name).read_text()
        assert "Accuracy, OOD" in Path("out", name).read_text()


def test_intervals_are_wider_where_images_come_from_few_patients(domains):
    def width(patients):
        with open(f"{patients}.csv", "w", newline="") as file:
            rows = [
                [path, path.parent.name, site, f"{site}{number * patients // 60}"]
                for site in ("blue", "grey", "yellow")
                for number, path in enumerate(sorted(domains.glob(f"{site}/*/*")))
            ]
            csv.writer(file).writerows([["path", "label", "site", "patient"], *rows])
        settings = COMMON | {"data": f"{patients}.csv", "lr": 1e-4, "rounds": 1}
        done = fedcausal_app.compare(**settings, methods="fedavg", seeds=[0])
        (table,) = json.loads((done.folder / "comparison.json").read_text())["tables"]
        return table["intervals"][0]["high"] - table["intervals"][0]["low"]

    assert width(patients=6) > 1.5 * width(patients=60) > 0
