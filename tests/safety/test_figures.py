"""Headline figures are honest, and the same in every command."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from support import CLASSES, FOLDER_RUN, save_image, write_domains

import fedcausal_app
from fedcausal_app import InputError

RUN = FOLDER_RUN | {"method": "fedavg", "rounds": 4, "local_steps": 8, "data": "set"}


def shade(rng, level):
    return rng.normal(level, 25, (8, 8, 3)).clip(0, 255).astype(np.uint8)


def write_shades(site, benign, malignant, levels=(70, 180)):
    """So many images of each class, as noise around its level."""
    rng, counts = np.random.default_rng(list(site.encode())), (benign, malignant)
    for label, count, level in zip(("benign", "malignant"), counts, levels, strict=True):
        for number in range(count):
            save_image(Path("set", site, label, f"{number}.png"), shade(rng, level))


def test_copies_of_training_images_count_in_no_command(domains):
    clean = fedcausal_app.run(**RUN | {"data": domains}).result["tests"]["blue"]
    shutil.copytree(domains, "set")
    for path in Path("set/grey").glob("*/*"):
        shutil.copy(path, f"set/blue/{path.parent.name}/copy {path.name}")
    run = fedcausal_app.run(**RUN)
    test, found = run.result["tests"]["blue"], fedcausal_app.evaluate(run, "set/blue")
    for key in ("accuracy", "balanced_accuracy", "auc", "count"):
        assert test[key] == pytest.approx(clean[key]) == found[key]
    assert found["left_out"] == 60
    right = [
        one.label == one.path.parent.name for one in fedcausal_app.load(run).predict("set/blue")
    ]
    assert test["accuracy_with_copies"] == pytest.approx(np.mean(right))
    page = fedcausal_app.write_report(run, images="set/blue").read_text()
    assert f"{test['accuracy']:.1%}" in page


def write_patients(sites, images):
    """Each site numbers its 12 patients from 1. At the last, half look like the other class."""
    rng, rows = np.random.default_rng(list(sites.encode())), ["path,label,site,patient"]
    for site in sites:
        for patient in range(1, 13):
            is_ill = patient > 6
            looks_ill = is_ill ^ (site == sites[-1] and patient % 2 == 1)
            for number in range(images):
                path = save_image(
                    f"{site}/{patient}-{number}.png", shade(rng, 70 + 110 * looks_ill)
                )
                rows.append(f"{path},{'ill' if is_ill else 'well'},{site},{patient}")
    Path("all.csv").write_text("\n".join(rows))
    Path("last.csv").write_text("\n".join([rows[0], *rows[-12 * images :]]))


def test_intervals_count_patients_and_each_site_has_its_own_numbers():
    write_patients("abc", images=6)
    run = fedcausal_app.run(**RUN | {"data": "all.csv", "target": "c", "report": True})
    assert (run.result["tests"]["c"]["count"], run.result["tests"]["c"]["accuracy"]) == (72, 0.5)
    low, high = fedcausal_app.evaluate(run, "last.csv")["accuracy_interval"]
    assert (low, high) == pytest.approx(binomtest(6, 12).proportion_ci(method="wilson"), abs=0.02)
    page = (run.folder / "report.html").read_text()
    assert all(f"{100 * end:.1f}" in page for end in (low, high))
    write_patients("xy", images=1)
    assert fedcausal_app.evaluate(run, "all.csv")["patients"] == 24


@pytest.mark.parametrize("secure", [False, True])
def test_a_source_that_lacks_a_class_does_not_lift_the_validation_score(secure):
    write_shades("a", 200, 0)
    write_shades("b", 20, 10, levels=(70, 70))
    settings = {"target": None, "balance": "none", "rounds": 1, "local_steps": 30, "lr": 1e-3}
    run = fedcausal_app.run(**RUN | settings, secure_aggregation=secure)
    assert {one.label for one in fedcausal_app.load(run).predict("set/b")} == {"benign"}
    assert run.result["validation"]["balanced_accuracy"] == pytest.approx(0.5)


@pytest.mark.parametrize("secure", [False, True])
def test_a_source_with_swapped_labels_is_named_and_there_is_no_forecast(secure):
    for site in "abc":
        write_shades(site, 60, 60)
    write_shades("odd", 40, 40, levels=(180, 70))
    settings = RUN | {"method": "fedcausal", "target": None, "secure_aggregation": secure}
    result = fedcausal_app.run(**settings).result
    (named,) = (text for text in result["warnings"] if "far under chance" in text)
    assert named.startswith("At 'odd'")
    assert named.endswith("labels.benign=malignant labels.malignant=benign")
    assert result["forecast"] is None


def test_calibrate_refuses_training_images_even_for_a_moved_model(trained, domains):
    shutil.copytree(trained.folder / "model", "moved")
    for model in (trained, "moved"):
        with pytest.raises(InputError, match="trained on 48 of these 60 images"):
            fedcausal_app.calibrate(model, domains / "grey", "model")
    assert not Path("model").exists()
    calibrated = fedcausal_app.calibrate(trained, domains / "grey", "model", duplicates="drop")
    assert calibrated.site.summary.images == 12


@pytest.fixture
def shaded():
    for site in "ab":
        write_shades(site, 40, 40, levels=(100, 150))
    return fedcausal_app.run(**RUN | {"target": None})


def test_probabilities_hold_at_the_sites_prevalence_and_the_label_is_even(shaded):
    for site in ("labelled", "fresh"):
        write_shades(site, 380, 20, levels=(123, 126))
    model = fedcausal_app.calibrate(shaded, "set/labelled", "model")
    found = model.predict("set/fresh")
    assert np.mean([one.probabilities[1] for one in found]) == pytest.approx(0.05, abs=0.02)
    rates = model.evaluate("set/fresh")["classes"]
    assert abs(rates["benign"]["sensitivity"] - rates["malignant"]["sensitivity"]) < 0.3


def test_the_report_uses_the_models_threshold_as_evaluate_does(shaded):
    for site in ("labelled", "fresh"):
        write_shades(site, 60, 60, levels=(123, 126))
    goals = {"positive": "malignant", "sensitivity": 0.9}
    model = fedcausal_app.calibrate(shaded, "set/labelled", "model", **goals)
    found = model.evaluate("set/fresh")
    likeliest = [one.probabilities.argmax() for one in model.predict("set/fresh/malignant")]
    assert found["classes"]["malignant"]["sensitivity"] > np.mean(likeliest)
    page = fedcausal_app.write_report(model, images="set/fresh")
    assert f"{found['accuracy']:.1%}" in page.read_text()


@pytest.mark.parametrize("frame", ["black", "frozen"])
def test_a_stopped_camera_is_drift(frame, trained, domains):
    usual = [np.array(Image.open(path)) for path in sorted(domains.glob("grey/*/*"))]
    assert fedcausal_app.monitor(trained, usual)["drift"] is False
    stuck = [usual[0] * (frame == "frozen")] * 30
    assert fedcausal_app.monitor(trained, usual + stuck)["drift"] is True
    assert fedcausal_app.monitor(trained, stuck)["stuck"] == 1


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_a_class_that_a_joining_site_brings_is_learnt(tune, on_clip):
    write_domains(Path("set"))
    for site in ("grey", "yellow"):
        shutil.rmtree(f"set/{site}/two")
    old = on_clip(data="set", target=None, domains="grey,yellow", tune=tune)
    new = fedcausal_app.update(old, add="blue", out="new", progress=False)
    fresh = on_clip(data="set", target=None, tune=tune)
    found = [fedcausal_app.load(run).predict("set/blue/two") for run in (new, fresh)]
    learnt, best = (sum(one.label == "two" for one in answers) for answers in found)
    assert (new.result["classes"], learnt >= best - 1, best > 10) == (CLASSES, True, True)


def test_a_site_that_the_start_trained_on_is_no_target(trained, domains):
    with pytest.raises(InputError, match="was trained on 'grey', so that is no unseen site"):
        fedcausal_app.run(**FOLDER_RUN | {"target": "grey"}, data=domains, start_from=trained)
