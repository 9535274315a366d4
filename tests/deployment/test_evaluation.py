"""`evaluate --engine`, with deployed sites in this process."""

import json
import shutil
from pathlib import Path

import pytest
from support import FOLDER_RUN, SITES, Profiled, run_on_grid

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.deployment.site.terms import Terms
from fedcausal_app.experiment.site_scores import _plan_for, score_at_sites
from fedcausal_app.inference.scores import SiteEvaluations
from fedcausal_app.protocol import requests
from fedcausal_app.protocol.packing import pack
from fedcausal_app.settings import Settings

ASKED = Settings.from_flat({"method": "fedavg", "sites": SITES, "connect-timeout": 1})


def scores_at(grid, model):
    return SiteEvaluations.of(score_at_sites(Path(model), ASKED, grid))


def test_sites_give_what_evaluate_gives_there_and_sources_only_validation(domains):
    grid = Profiled(domains)
    run = run_on_grid(grid, **FOLDER_RUN | {"data": "sites", "out": "out"})[0]
    grid.replies.clear()
    found = scores_at(grid, run)
    local = json.loads(json.dumps(fedcausal_app.evaluate(run, domains / "blue")))
    shared = local.keys() & found["sites"]["blue"].keys()
    assert shared >= {"accuracy", "auc", "classes", "class_counts", "balanced_accuracy_interval"}
    assert all(found["sites"]["blue"][key] == local[key] for key in shared)
    # Each source validated on four images of a class, which are too few to report.
    assert (list(found["sites"]), found["count"]) == (["blue"], 60)
    assert "under 5 patients" in found["declined"]["grey"]
    assert ".png" not in grid.text()
    assert all(not one["arrays"] for one in grid.replies if hasattr(one, "config_records"))
    assert not list(Path("state-blue").glob("tmp*"))


def test_a_site_keeps_small_classes_its_words_and_its_required_privacy(trained, domains):
    data = Path(shutil.copytree(domains, "data"))
    (data / "blue/two").rename(data / "blue/dos")
    for path in sorted(data.glob("blue/one/*"))[3:]:
        shutil.copy(data / "blue/one/00.png", path)  # copies make no class larger
    grid = Profiled(data, blue={"labels": {"dos": "two"}}, yellow={"require": "dp"})
    found = scores_at(grid, trained)
    assert found["sites"]["blue"]["class_counts"] == {"one": 0, "two": 20, "zero": 20}
    assert "requires" in found["declined"]["yellow"]
    said = " ".join(found.sentences())
    assert "blue left out classes" in said
    assert "grey took part, and has no list" in said


def test_a_model_on_a_frozen_encoder_is_scored_with_the_sites_own_copy(on_clip, clip, domains):
    run = on_clip()
    grid = Profiled(domains, blue={"encoders": str(shutil.copytree(clip, "encoder"))})
    found = scores_at(grid, run)
    assert found["sites"]["blue"]["accuracy"] == run.result["tests"]["blue"]["accuracy"]
    assert "no folder with the weights" in found["declined"]["grey"]


def test_consent_to_score_a_model_is_for_that_model_alone(trained, domains):
    plan = _plan_for(fedcausal_app.load(trained).spec, ASKED).to_json()
    training = json.dumps(json.loads(plan) | {"evaluates": ""})
    assert Terms.of(plan).shown != Terms.of(training).shown
    # The worker would take this for a plan to train, so the owner must read it as one.
    assert Terms.of(json.dumps(json.loads(plan) | {"evaluates": 0})) == Terms.of(training)
    site, weights = Profiled(domains).sites[0], fedcausal_app.load(trained).network.get_weights()
    for request in (
        requests.TrainRequest(plan=plan, site="blue"),
        requests.EvaluationRequest(plan=plan, description="{}"),
        requests.EvaluationRequest(plan=training, description="{}", weights=weights),
    ):
        assert "may only score the model" in site.respond(request.kind, pack(request)).reason


def test_a_model_with_one_sites_features_goes_to_no_other(trained, domains):
    model = fedcausal_app.calibrate(trained, domains / "blue", "model")
    with pytest.raises(InputError, match="holds features of its images"):
        scores_at(Profiled(domains), model)
