"""Sites with profiles, without Flower's processes between them and the server."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from messages import (
    TEST,
    arrays_in,
    fields_in,
    rewrite,
)
from support import (
    FOLDER_RUN,
    QUICK,
    SITES,
    Profiled,
    call_main,
    final_hash,
    rounds_of,
    run_on_grid,
)

import fedcausal_app
from fedcausal_app import InputError, RunError
from fedcausal_app.deployment.encoder_pack import pack_encoder
from fedcausal_app.deployment.site.models import list_models
from fedcausal_app.deployment.site.worker import DeployedSite
from fedcausal_app.experiment.lifecycle import run_experiment
from fedcausal_app.experiment.orders import UpdateOrder
from fedcausal_app.experiment.resume import check_not_revoked, finished_result, stored_settings
from fedcausal_app.experiment.update import updated_settings
from fedcausal_app.report.charts import Chart
from fedcausal_app.settings.schema import AT_SITES


def test_a_site_reads_and_writes_only_what_its_profile_names(domains):
    run, _ = run_on_grid(Profiled(domains), **FOLDER_RUN, data="/elsewhere", clients=7, out="out")
    assert final_hash(run) == final_hash(fedcausal_app.run(**FOLDER_RUN, data=domains))
    assert "ignore: data, clients" in run.result["warnings"][0]
    assert not Path("out/sites").exists()
    assert len(list(Path("state-grey").rglob("round-*"))) == 2


@pytest.mark.gpu
def test_a_site_trains_on_its_gpu(domains):
    grid = Profiled(domains, grey={"device": "cuda"}, yellow={"device": "cpu"})
    run, _ = run_on_grid(grid, **FOLDER_RUN | {"rounds": 8}, out="out")
    assert [run.result["sites"][name]["device"] for name in ("grey", "yellow")] == ["cuda", "cpu"]
    assert run.result["validation"]["accuracy"] > 0.8


def test_a_run_does_not_resume_with_a_revoked_sites_data_and_an_update_forgets_it(domains):
    grid = Profiled(domains)
    plain = FOLDER_RUN | {"target": None, "secure_aggregation": False}
    run_on_grid(grid, **plain, data=AT_SITES, out="out", connect_timeout=1)
    settings, events = stored_settings(Path("out").absolute(), {"rounds": 3}), []
    grid.offline.add("yellow")
    with pytest.raises(InputError, match=r"'yellow' has been revoked.* --remove yellow"):
        check_not_revoked(settings, ["blue", "grey"])
    run_experiment(settings, grid, events.append, True)
    said = [one["text"] for one in events if "--remove yellow" in one.get("text", "")]
    assert [text.partition(".")[0] for text in said] == ["Site 'yellow' is not connected"]

    changes = {"out": str(Path("new").absolute())}
    updated = updated_settings(UpdateOrder(run="out", remove=["yellow"], changes=changes))
    run_experiment(updated, grid, events.append)
    never = FOLDER_RUN | {"target": None, "rounds": 3, "domains": "blue,grey"}
    assert final_hash("new") == final_hash(fedcausal_app.run(**never, data=domains))
    assert finished_result(updated)["trained_on"] == ["blue", "grey"]


def test_only_a_sites_profile_says_how_its_files_are_labelled(domains):
    paths = sorted(domains.glob("grey/*/*"))
    rows = (
        f"{path.parent.name}/{path.stem},{path.parent.name},Ms {n}\n"
        for n, path in enumerate(paths)
    )
    Path("grey.csv").write_text("scan,kind,name\n" + "".join(rows))
    own = {"data": "grey.csv", "images": str(domains / "grey"), "window": "0,9", "fit": "pad"}
    grid = Profiled(domains, grey=own | {"columns": {"path": "scan", "label": "kind"}})
    prying = {"columns": {"label": "name"}, "layout": "group/class"}
    run, _ = run_on_grid(grid, **FOLDER_RUN, data="at-sites", secure_aggregation=False, **prying)
    assert final_hash(run) == final_hash(fedcausal_app.run(**FOLDER_RUN, data=domains))
    assert "ignore: layout, columns.label" in run.result["warnings"][0]
    assert "kind" not in str(run.result["sites"])


def test_sites_differ_in_role_classes_and_limits(domains):
    root = Path(shutil.copytree(domains, "images")).absolute()
    shutil.rmtree(root / "grey" / "one")
    grid = Profiled(root, blue={"role": "evaluate"}, grey={"micro-batch": 3, "precision": "bf16"})
    result = run_on_grid(grid, **FOLDER_RUN | {"target": None, "rounds": 6})[0].result
    assert [(s["role"], s["precision"]) for s in result["sites"].values()] == [
        ("target", "fp32"),
        ("source", "bf16"),
        ("source", "fp32"),
    ]
    assert result["classes"] == ["one", "two", "zero"]
    assert result["validation"]["accuracy"] > 0.7


def test_no_file_name_leaves_a_site(domains):
    root = Path(shutil.copytree(domains, "patient-data")).absolute()
    (root / "grey" / "one" / "patient-smith.png").write_text("not an image")
    grid = Profiled(root)
    run, _ = run_on_grid(grid, **FOLDER_RUN)
    assert any("'grey' skipped 1 file and" in warning for warning in run.result["warnings"])
    assert "patient" not in json.dumps([reply["config"]["info"] for reply in grid.replies])
    shutil.rmtree(root / "grey")
    with pytest.raises(InputError, match="see its log") as caught:
        run_on_grid(Profiled(root), **FOLDER_RUN)
    assert "patient" not in str(caught.value)


@pytest.mark.parametrize("tune", ["auto", "lora"])
def test_local_weights_are_found_through_the_profile_by_hash(
    domains, clip, on_clip, monkeypatch, tune
):
    monkeypatch.setattr("fedcausal_app.server.survey.is_remote", lambda grid: True)
    settings = QUICK | {
        "target": "blue",
        "backbone": f"open_clip:local-dir:{clip}",
        "data": domains,
        "tune": tune,
    }
    with pytest.raises(InputError, match="'blue' has no folder with the weights"):
        run_on_grid(Profiled(domains), **settings)  # although the server's path is readable here
    own = {"encoders": str(shutil.copytree(clip, Path("own").absolute()))}
    run, _ = run_on_grid(Profiled(domains, **dict.fromkeys(SITES, own)), **settings)
    assert final_hash(run) == final_hash(on_clip(tune=tune))


def test_a_trained_hub_backbone_needs_no_hub_at_a_site_that_has_it_packed(
    domains, hf_clip, monkeypatch
):
    monkeypatch.setattr("fedcausal_app.server.survey.is_remote", lambda grid: True)
    cache = Path("hub/models--lab--tiny").absolute()
    shutil.copytree(hf_clip, cache / "snapshots" / ("0" * 40))
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    pack_encoder("hf:lab/tiny", Path("packed"))
    grid, push = (
        Profiled(domains, **{site: {"encoders": "packed"} for site in SITES}),
        Profiled.push_messages,
    )

    def without_the_hub(messages):
        with monkeypatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "nowhere")
            return push(grid, messages)

    grid.push_messages = without_the_hub
    settings = {"data": "at-sites", "method": "fedavg", "backbone": "hf:lab/tiny", "rounds": 1}
    run, _ = run_on_grid(grid, **QUICK | settings)
    shutil.rmtree(cache)
    (model,) = list_models(Path("state-grey"))
    own = fedcausal_app.load(model["path"]).evaluate(domains / "blue")
    assert own == fedcausal_app.load(run, backbone="hf:./packed").evaluate(domains / "blue")


def test_a_site_that_leaves_and_restarts_rejoins_with_its_state(domains):
    grid, push = Profiled(domains), Profiled.push_messages

    def leave_and_return(messages):
        number = fields_in(messages[0].content).get("round")
        grid.offline = {"grey"} if number == 1 else set()
        grid.sites[1] = DeployedSite("grey.yaml")
        return push(grid, messages)

    grid.push_messages = leave_and_return
    run, _ = run_on_grid(grid, **FOLDER_RUN | {"rounds": 3})
    assert [r["absent"] for r in rounds_of(run)] == [{}, {"grey": "it is not connected"}, {}]
    kept = sorted(path.name for path in Path("state-grey").rglob("round-*"))
    assert kept == ["round-000001.safetensors", "round-000003.safetensors"]


def test_it_gives_up_on_a_named_site_that_never_comes(domains):
    with pytest.raises(RunError, match="Gave up waiting for green to connect"):
        run_on_grid(Profiled(domains), **FOLDER_RUN, sites="blue,grey,green", connect_timeout=0)


def test_a_run_goes_on_without_a_site_that_declines(domains):
    grid, settings = Profiled(domains, grey={"require": "dp"}), FOLDER_RUN | {"out": "out"}
    result = run_on_grid(grid, **settings)[0].result
    assert (list(result["sites"]), list(result["declined"])) == (["blue", "yellow"], ["grey"])
    assert "Site 'grey' declines: it requires differential privacy" in result["warnings"][0]
    assert not Path("state-grey/models").exists()
    longer = run_on_grid(Profiled(domains), True, **settings | {"rounds": 3})[0].result
    assert (longer["sites"].keys(), longer["declined"]) == (
        result["sites"].keys(),
        result["declined"],
    )


def test_a_site_that_was_away_gets_the_model_on_resume(domains):
    grid, push = Profiled(domains), Profiled.push_messages

    def leave_at_the_end(messages):
        if messages[0].metadata.message_type == TEST:
            grid.offline = {"grey"}
        return push(grid, messages)

    grid.push_messages = leave_at_the_end
    run, _ = run_on_grid(grid, **FOLDER_RUN, out="out")
    assert (run.result["undelivered"], list_models(Path("state-grey"))) == (["grey"], [])
    assert finished_result(stored_settings(run.folder.absolute(), {})) is None
    run, _ = run_on_grid(Profiled(domains), True, **FOLDER_RUN, out="out")
    expected = [one.confidence for one in fedcausal_app.load(run).predict(domains / "blue/one")]
    for site in SITES:
        (model,) = list_models(Path(f"state-{site}"))
        found = fedcausal_app.load(model["path"]).predict(domains / "blue/one")
        assert ([one.confidence for one in found], run.result["undelivered"]) == (expected, [])


def test_a_site_scores_the_model_that_it_receives(domains, succeed):
    grid = Profiled(domains)
    grid.sites[0] = DeployedSite("blue.yaml", scores_models=True)
    run, _ = run_on_grid(grid, **FOLDER_RUN)
    accuracy = run.result["tests"]["blue"]["accuracy"]
    shown = succeed("site", "models", "blue.yaml")
    assert (f"{accuracy:.1%} accuracy" in shown, "report.html" in shown) == (True, True)


def test_a_site_keeps_no_model_that_fails_its_hash_and_no_name_of_other_code(domains):
    grid, push = Profiled(domains), Profiled.push_messages

    def tamper(messages):
        changes = {"blue": {"weights_sha256": "0"}, "grey": {"method": "os:abort"}}
        for message in messages:
            if text := fields_in(message.content).get("description"):
                changed = json.loads(text) | changes.get(message.metadata.group_id, {})
                rewrite(message.content, description=json.dumps(changed))
        return push(grid, messages)

    grid.push_messages = tamper
    assert run_on_grid(grid, **FOLDER_RUN)[0].result["undelivered"] == ["blue"]
    assert list_models(Path("state-blue")) == []
    assert "abort" not in next(Path("state-grey").rglob("model.json")).read_text()


def test_a_target_that_was_absent_is_tested_on_resume(domains):
    grid, push = Profiled(domains), Profiled.push_messages
    grid.push_messages = lambda messages: (grid.offline.add("blue"), push(grid, messages))[1]
    settings = FOLDER_RUN | {"connect_timeout": 0, "out": "out"}
    result = run_on_grid(grid, **settings)[0].result
    assert (result["tests"], result["absent_targets"]) == ({}, ["blue"])
    assert list(run_on_grid(Profiled(domains), True, **settings)[0].result["tests"]) == ["blue"]


@pytest.mark.parametrize(
    ("terms", "refused", "taken", "message"),
    [
        ({"require": "secure-aggregation"}, {}, {"secure_aggregation": True}, "secure aggregation"),
        ({"require": ["dp"]}, {}, {"dp": {"epsilon": 40}}, "differential privacy"),
        ({"max-epsilon": 40}, {"dp": {"epsilon": 41}}, {"dp": {"epsilon": 40}}, "diff.* to 40 or"),
    ],
)
def test_a_profile_can_require_privacy(domains, terms, refused, taken, message):
    with pytest.raises(
        InputError, match=f"needs 2 site.* Site 'grey' declines: it requires {message}"
    ):
        run_on_grid(Profiled(domains, grey=terms), **FOLDER_RUN | refused, quorum=1)
    run, _ = run_on_grid(Profiled(domains, blue=terms), **FOLDER_RUN | taken | {"rounds": 1})
    assert "which a target's scores do not have" in run.result["warnings"][0]
    run, _ = run_on_grid(Profiled(domains, grey=terms), **FOLDER_RUN | taken | {"rounds": 1})
    assert list(rounds_of(run)[0]["sites"]) == ["grey", "yellow"]


def test_no_sum_for_the_report_is_that_of_a_few_images(domains):
    root = Path(shutil.copytree(domains, "images")).absolute()
    for path in sorted((root / "blue" / "one").iterdir())[1:]:
        path.unlink()
    grid = Profiled(root)
    run, _ = run_on_grid(grid, **FOLDER_RUN)
    sums = arrays_in(grid.replies[-4])  # the receipts for the model follow
    assert sums["prediction_sums/0/counts"].tolist() == [0, 20, 20]
    assert sums["feature_sums/0/features/counts"].tolist() == [0, 20, 20]
    assert not any(41 in array.shape or 40 in array.shape for array in sums.values())
    for bins in (sums["prediction_sums/0/odds"], sums["prediction_sums/0/reliability"][..., 0]):
        assert bins[bins > 0].min() >= 5
    assert run.result["tests"]["blue"]["count"] == 41


def test_what_small_sites_cannot_fit_is_said_everywhere(domains, capsys, monkeypatch):
    run, events = run_on_grid(Profiled(domains), **FOLDER_RUN)
    said = "The model cannot flag unfamiliar images: the sources have too few validation images"
    errors = call_main(capsys, monkeypatch, "predict", run.folder, domains / "blue")[2]
    card, console = (run.folder / "model/README.md").read_text(), json.dumps(events[:-1])
    for text in (run.result["skipped"][0], run.result["warnings"][-1], card, console, errors):
        assert said in text


@pytest.mark.parametrize("is_hidden_class_wrong", [False, True])
def test_hiding_small_counts_hides_no_error(domains, monkeypatch, is_hidden_class_wrong):
    """The target has three images of one class, which it does not report by class."""
    monkeypatch.setattr(Chart, "render", lambda chart: {"svg": b""})
    root = Path(shutil.copytree(domains, "images")).absolute()
    shutil.rmtree(root / "blue/two")
    (root / "blue/two").mkdir()
    for number in range(3):
        source = domains / ("grey/zero" if is_hidden_class_wrong else "grey/two")
        shutil.copy(source / f"0{number}.png", root / "blue/two")
    run, _ = run_on_grid(Profiled(root), **FOLDER_RUN | {"rounds": 8, "report": True})
    test, report = run.result["tests"]["blue"], json.loads((run.folder / "report.json").read_text())
    bins = json.loads((run.folder / "analysis.json").read_text())["tests"]["blue"]["calibrated"]
    assert (sum(bins["count"]), min(bins["count"]) >= 5) == (test["count"], True)
    assert np.average(bins["accuracy"], weights=bins["count"]) == pytest.approx(test["accuracy"])

    page, facts = (run.folder / "report.html").read_text(), [f["value"] for f in report["facts"]]
    assert f"3 of the 43 images, with {3 * is_hidden_class_wrong} of the" in page
    assert ("Confusion, test blue" in report["figures"]) != is_hidden_class_wrong
    assert ("withheld, since" in page, "Withheld" in facts) == (is_hidden_class_wrong,) * 2
