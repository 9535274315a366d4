"""What releases 0.1 and 0.2 stored opens, predicts and goes on. `store.py` made the archives."""

import json
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pytest
from deployed import Deployment, wait_for
from support import rounds_of

import fedcausal_app
from fedcausal_app._flower.environment import free_port
from fedcausal_app.deployment import provision
from fedcausal_app.evaluation.forecast import describe_forecast
from fedcausal_app.experiment.orders import UpdateOrder
from fedcausal_app.experiment.update import updated_settings
from fedcausal_app.methods.fedcausal import FedCausal
from fedcausal_app.models import SIGLIP
from fedcausal_app.planning.defaults import with_defaults
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.stored import migrations
from fedcausal_app.stored.result import read_result

HERE = Path(__file__).parent
RUNS = ["private state", "clip without a tokenizer", "clip that trains", "swapped colours"]
RUNS += ["adapted", "secure", "odd folder", "odd table"]
EACH_RUN = [("0.1", name) for name in RUNS[:4]] + [("0.1", "secure")]
EACH_RUN += [("0.2", name) for name in (*RUNS, "lora")]


def unpack(release):
    """Put the release's files into the working folder, beside their images."""
    here = Path.cwd()
    with tarfile.open(HERE / f"stored-{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    for path in (*here.rglob("*.json"), *here.rglob("*.yaml")):
        path.write_text(path.read_text().replace("/stored/", f"{here}/"))
    runpy.run_path(str(HERE / "stored_images.py"))["write_images"](here)


def assert_predicts_as_stored(model, images, **reading):
    labels, flags, probabilities = zip(
        *json.loads(Path(model, "predictions.json").read_text()), strict=True
    )
    found = fedcausal_app.load(model, **reading).predict(images)
    np.testing.assert_allclose([one.probabilities for one in found], probabilities, atol=1e-4)
    assert [(one.label, one.unfamiliar) for one in found] == list(zip(labels, flags, strict=True))


@pytest.mark.parametrize(("release", "name"), EACH_RUN)
def test_a_run_predicts_and_resumes_as_it_would_have(release, name, monkeypatch):
    # Those releases did not solve the head again, and all training before that is the same.
    monkeypatch.setattr(FedCausal, "_with_head_solved_again", lambda self, state, server: state)
    unpack(release)
    run = Path("runs", name)
    if "odd" in name:  # that release measured one window for the images of a call
        assert_predicts_as_stored(run, "odd/blue", window="each")
    else:
        assert_predicts_as_stored(run, "digits/blue")
    assert fedcausal_app.write_report(run).exists()

    fedcausal_app.resume(run, rounds=2, progress=False)
    expected = json.loads((run / "after-two-rounds.json").read_text())
    (same,) = (one for one in rounds_of(run) if one["round"] == expected["selected_round"])
    for key in ("count", "loss"):  # another CPU rounds in another way, so no hash is compared
        assert same["validation"][key] == pytest.approx(expected["validation"][key], rel=1e-3)


@pytest.mark.parametrize("name", ["odd folder", "odd table"])
def test_a_run_whose_images_are_now_read_otherwise_predicts_and_offers_a_new_start(name):
    unpack("0.1")
    run = Path("runs", name)
    assert_predicts_as_stored(run, sorted(Path("odd/blue").glob("*/*")))
    assert fedcausal_app.write_report(run).exists()
    with pytest.raises(fedcausal_app.InputError, match=r"An earlier release began.*'start-from'"):
        fedcausal_app.resume(run, rounds=2, progress=False)


def test_a_model_that_adapted_in_its_own_way_opens_and_resumes():
    unpack("0.1")
    labels = [row[0] for row in json.loads(Path("runs/adapted/predictions.json").read_text())]
    model = fedcausal_app.load("runs/adapted")
    assert model.adapt
    assert np.mean(np.array([one.label for one in model.predict("digits/blue")]) == labels) > 0.8
    assert fedcausal_app.resume("runs/adapted", rounds=2, progress=False).result["rounds"] == 2


def test_a_calibrated_model_predicts_as_it_did():
    unpack("0.2")
    assert_predicts_as_stored("calibrated", "digits/blue")
    assert fedcausal_app.monitor("calibrated", "digits/blue")["drift"] is False


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_comparison_gets_a_report_and_goes_on_without_repeating_a_run(release):
    unpack(release)
    assert "95% interval" in fedcausal_app.write_report("comparison").read_text()
    before = {path: path.stat().st_mtime_ns for path in Path().glob("comparison/*/*/result.json")}
    settings = {"data": "colored-digits", "clients": 2, "test_p": "0.1", "rounds": 1}
    settings |= {"backbone": "mlp", "image_size": 4, "local_steps": 2, "lr_schedule": "constant"}
    settings |= {"engine": "inline", "profile": "cpu", "progress": False}
    done = fedcausal_app.compare(**settings, methods="fedavg,fedprox", out="comparison")
    after = {path: path.stat().st_mtime_ns for path in Path().glob("comparison/*/*/result.json")}
    assert (done.failed, len(before), after) == (0, 2, before)


def test_a_sites_record_and_models_open(succeed):
    unpack("0.2")
    assert "Verified" in succeed("site", "log", "federation/sites/grey")
    (model,) = json.loads(succeed("site", "models", "federation/sites/grey", "--json"))
    assert model["fault"] is None
    assert len(fedcausal_app.load(model["path"]).predict("digits/blue")) == 60


@pytest.mark.ray
@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_federation_starts_and_its_run_goes_on_from_the_sites_state(release):
    unpack(release)
    folder, port = Path("federation").absolute(), free_port()
    (folder / "server" / "server.yaml").write_text(
        f"format: 1\nhost: 127.0.0.1\nlisten: 127.0.0.1\nport: {port}\ncontrol-port: {free_port()}"
    )
    provision.renew(folder)  # the stored certificate runs out
    deployed = Deployment(folder)
    try:
        deployed.start("server")
        for name in ("grey", "yellow"):
            deployed.configure(name, server=f"127.0.0.1:{port}")
            deployed.start(name)
        wait_for(lambda: len(deployed.online()) == 2)
        result = fedcausal_app.resume("runs/deployed", rounds=2, progress=False).result
    finally:
        deployed.close()
    assert (result["rounds"], result["undelivered"]) == (2, [])
    assert len(list(folder.glob("sites/*/state/*/*/round-000002.safetensors"))) == 2


def test_a_model_that_averages_views_opens_whole_and_gives_nearly_its_old_answers():
    unpack("0.2")
    labels = [row[0] for row in json.loads(Path("runs/views/predictions.json").read_text())]
    model = fedcausal_app.load("runs/views")
    assert model.views.predict == 2
    assert np.mean(np.array([one.label for one in model.predict("digits/blue")]) == labels) > 0.85
    assert fedcausal_app.resume("runs/views", rounds=2, progress=False).result["rounds"] == 2


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_new_run_from_an_old_one_has_todays_safe_defaults(release):
    unpack(release)
    old = Path("runs/private state")
    repeated = resolve({"config": old / "config.yaml"})
    updated = updated_settings(UpdateOrder(run=str(old), remove=["yellow"]))
    for settings in (repeated, updated):
        assert (settings.secure_aggregation, settings.quorum) == (None, None)
        assert (settings.report_images, settings.group_pattern) == (False, None)


def test_the_stored_settings_of_a_run_that_left_tuning_open_keep_their_values():
    stored = {"compatibility": "0.2", "frozen": "true", "rounds": "20", "if-tuned.rounds": "24"}
    assert migrations.run_settings(stored, 1).items() >= {("frozen", "true"), ("rounds", "20")}
    assert not migrations.requested_settings(stored, 1).keys() & {"frozen", "rounds"}


def test_a_private_run_of_fedcausal_is_found_under_its_old_name():
    old = {"compatibility": "0.2", "fedcausal.leave-out": "false"}
    today = {"fedcausal.": {"closed_form": False, "weight": 0.5}}
    options = migrations.run_identity(today, old, {})["fedcausal."]
    assert list(options.items()) == [("closed_form", False), ("leave_out", False), ("weight", 0.5)]


def test_a_comparison_and_an_update_keep_the_encoder_that_was_the_default():
    config = {"compatibility": "0.2", "backbone": SIGLIP, "validate-every": "4"}
    flags = {"data": "images", "tune": "lora"}
    then = with_defaults(migrations.defaults_since_changed(config, is_tuned=True) | flags)
    assert (then.backbone, then.image_size, then.depths) == (SIGLIP, None, False)
    assert then.validate_every == 4

    unpack("0.2")
    path = Path("runs/lora/checkpoint/run.json")
    origin = json.loads(path.read_text())
    backbone = origin["given"].pop("backbone")  # as if it had been the default
    path.write_text(json.dumps(origin))
    updated = updated_settings(UpdateOrder(run="runs/lora", remove=["yellow"]))
    assert (updated.backbone, updated.depths) == (backbone, False)


def test_a_forecast_of_one_number_is_shown_as_that():
    unpack("0.2")
    result = read_result(Path("runs/lora"))
    assert f"expect {result['forecast']['score']:.0%} balanced" in describe_forecast(result)
