"""What a run decides before it trains: what to tune, and which interventions are vetoed."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageOps
from scipy.stats import pointbiserialr
from support import final_hash, weights_of, write_domains

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.deployment.site.profile import SiteProfile
from fedcausal_app.deployment.site.terms import Terms
from fedcausal_app.methods.vetoes import correlation_sums, label_survives
from fedcausal_app.models import DINOV2_BASE, DINOV2_SMALL, SIGLIP
from fedcausal_app.planning.planner import make_plan
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.planning.survey import Survey
from fedcausal_app.tasks import SingleLabel

# The tiny CLIP barely sees these labels, so the default penalty would shrink them away.
FAINT = {"method": "fedcausal", "tune": "lora", "rounds": 4, "fedcausal": {"penalty": 0.01}}


def families_of(run):
    return {name.partition(":")[0]: name for name in run.result["interventions"]}


def relabelled(domains, classes):
    """Three sites whose images of a two are changed by a function for each class."""
    for index, path in enumerate(sorted(domains.glob("grey/two/*")) * 3):
        for name, change in classes.items():
            folder = Path("made", ["a", "b", "blue"][index // 20], name)
            folder.mkdir(parents=True, exist_ok=True)
            dimmed = np.asarray(Image.open(path)) * (1 - index / 300)
            change(Image.fromarray(dimmed.astype(np.uint8))).save(folder / f"{index}.png")
    return "made"


def test_where_orientation_is_the_label_it_survives(on_clip, domains):
    classes = {"plain": lambda x: x, "mirrored": ImageOps.mirror, "upside": lambda x: x.rotate(180)}
    run = on_clip(data=relabelled(domains, classes), **FAINT)
    assert "mirror" not in families_of(run)
    assert families_of(run).get("rotation") != "rotation"
    assert "gamma" in families_of(run)
    assert run.result["tests"]["blue"]["accuracy"] > 0.9


@pytest.mark.parametrize("depth", [0.05, 0.15])
def test_where_colour_is_the_label_it_survives(on_clip, domains, depth):
    def tint(*gains):
        return lambda x: Image.fromarray(((60 + 0.7 * np.asarray(x)) * gains).astype(np.uint8))

    classes = {"warm": tint(1, 1 - depth, 1 - 2 * depth), "cold": tint(1 - 2 * depth, 1 - depth, 1)}
    without_text = {"fedcausal": FAINT["fedcausal"] | {"text": False}}  # it knows no such words
    run = on_clip(data=relabelled(domains, classes), **FAINT | without_text)
    assert families_of(run).get("stain") != "stain"
    if depth == 0.05:
        assert "sees too little of the label" in run.result["decisions"][0]
    else:
        assert "blur" in families_of(run)
        assert run.result["tests"]["blue"]["accuracy"] >= 0.9


def test_one_class_that_a_change_destroys_is_enough_to_refuse_it():
    before = np.full(20, 0.8)
    assert label_survives(before, before - 0.1)
    assert not label_survives(before, np.append(before[1:], 0.1))


def test_a_user_can_rule_families_out(on_clip):
    run = on_clip(method="fedcausal", preserve="brightness,texture,marks")
    assert families_of(run)
    assert not families_of(run).keys() & {"gamma", "blur", "noise", "compression", "marks"}
    scratch = {"backbone": "mlp", "image_size": 8, "preserve": "colour"}
    assert on_clip(method="fedcausal", **scratch).result["choices"]["weight"] == 0
    with pytest.raises(InputError, match=r"feduni\.generator=false"):
        on_clip(method="feduni", **scratch)


def test_a_baseline_gets_the_same_interventions(on_clip):
    ours = on_clip(method="fedcausal", tune="lora")
    plain, changed = (
        on_clip(method="fedavg", tune="lora", augment=a) for a in ("auto", "interventions")
    )
    assert changed.result["interventions"] == ours.result["interventions"]
    assert final_hash(plain) != final_hash(changed)
    with pytest.raises(InputError, match="Name them"):
        on_clip(method="fedavg", backbone="mlp", augment="interventions")


def test_it_chooses_lora_says_why_and_its_stored_settings_repeat_the_run(on_clip, capsys):
    data = write_domains(Path("many"), per_class=45)
    for path in sorted(data.glob("grey/one/*"))[:12]:  # so that the sources disagree
        path.rename(data / "grey" / "two" / f"one-{path.name}")
    run = on_clip(method="fedcausal", data=data, progress=True, report=True)
    output, page = capsys.readouterr().out, (run.folder / "report.html").read_text()
    assert (run.result["tune"], run.result["frozen"]) == ("lora", False)
    for text in ("tune=lora: there are enough images", "interventions="):
        assert text in output
        assert text in page
    forecast = run.result["forecast"]
    assert 0.5 < forecast["score"] < 0.95  # a left-out source cannot foresee the wrong labels
    assert f"At a new site, expect {forecast['low']:.0%} to {forecast['high']:.0%}" in output
    assert "Forecast for a new site" in page

    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (stored["tune"], stored["rounds"], stored["lr"]) == ("lora", 2, 7e-4)  # ours, and LoRA's
    again = fedcausal_app.run(config=run.folder / "config.yaml", progress=False, report=False)
    assert (final_hash(again), again.result["decisions"]) == (final_hash(run), [])
    assert fedcausal_app.resume(run, rounds=3, progress=False).result["decisions"]
    assert on_clip(method="fedcausal", data=data, frozen=True).result["tune"] == "head"


@pytest.mark.parametrize(
    ("flops", "device", "images", "tune", "why"),
    [
        (5e9, "cpu", 600, "lora", "a cpu can tune this encoder"),
        (35e9, "cpu", 600, "head", "slow on a cpu"),
        (35e9, "cuda", 600, "lora", "a cuda can tune this encoder"),
        (5e9, "cpu", 100, "head", "100 training images are too few"),
    ],
)
def test_tuning_follows_the_hardware_and_gets_its_own_defaults(
    clip, flops, device, images, tune, why
):
    asked = resolve({"data": "images", "backbone": f"open_clip:local-dir:{clip}", "batch_size": 20})
    assert make_plan(asked, Survey()).is_draft
    survey = Survey(False, 2, images, frozenset({device, "cuda"}), (), flops, {"zoom": 0.5})
    plan = make_plan(asked, survey)
    assert (plan.is_draft, plan.settings.tune, plan.settings.batch_size) == (False, tune, 20)
    assert plan.settings.lr == {"lora": 7e-4, "head": 1e-4}[tune]
    assert plan.settings.interventions == ("zoom:0.5",)
    assert why in plan.reasons[0]


@pytest.mark.parametrize(
    ("flags", "devices", "encoder"),
    [
        ({}, {"cpu", "cuda"}, (DINOV2_SMALL, 154)),
        ({}, {"cuda", "mps"}, (DINOV2_BASE, None)),
        ({"image_size": 98}, {"cuda"}, (DINOV2_BASE, 98)),
        ({"preset": "cpu"}, {"cuda"}, (DINOV2_SMALL, 154)),
        ({"backbone": DINOV2_SMALL}, {"cuda"}, (DINOV2_SMALL, None)),
        ({"prompt": "a scan of {}"}, {"cuda"}, (SIGLIP, None)),
    ],
)
def test_the_default_encoder_follows_the_slowest_source(flags, devices, encoder):
    asked = resolve(flags | {"data": "images"})
    survey = Survey(False, 2, 600, frozenset(devices), (), 5e9, {"zoom": 0.5}, asked.backbone)
    first = make_plan(asked, survey)
    assert first.is_draft == first.vets_interventions == (encoder[0] == DINOV2_BASE)
    plan = make_plan(asked, replace(survey, encoder=first.settings.backbone))
    assert (plan.settings.backbone, plan.settings.image_size) == encoder
    assert (plan.is_draft, plan.settings.tune, plan.settings.depths) == (False, "lora", True)
    is_open = not flags.keys() - {"image_size"}
    assert plan.reasons[0].startswith(f"backbone={encoder[0]}: ") == is_open


def test_a_deployment_keeps_the_encoder_that_its_sites_hold_and_suggests_the_larger():
    survey = Survey(True, 2, 600, frozenset({"cuda"}), (), 5e9, {"zoom": 0.5})
    plan = make_plan(resolve({}, is_deployed=True), survey)
    assert (plan.settings.backbone, DINOV2_BASE in plan.reasons[0]) == (DINOV2_SMALL, True)
    terms = Terms.of(plan.to_json())
    assert terms.is_as_asked
    assert not list(terms.differences(SiteProfile(name="a", data=Path("images"))))


def test_the_default_encoder_gives_way_to_that_of_start_from():
    start = {"backbone": SIGLIP, "image-size": 224, "depths": False}
    survey = Survey(False, 2, 600, frozenset({"cuda"}), (), 5e9, {"zoom": 0.5}, start=start)
    settings = make_plan(resolve({"data": "images", "start_from": "old"}), survey).settings
    assert (settings.backbone, settings.image_size, settings.depths) == (SIGLIP, 224, False)


def test_under_differential_privacy_the_plan_says_what_is_lost():
    plan = make_plan(resolve({"data": "images", "dp.epsilon": 4}), Survey())
    assert (plan.settings.trained_part, plan.settings.depths) == ("head", False)
    assert "stays frozen and gives only its output" in plan.reasons[0]


def test_the_measure_is_the_point_biserial_correlation():
    rng = np.random.default_rng(0)
    labels = np.array([0] * 12 + [1] * 9 + [2] * 3)
    scores = rng.normal(size=(24, 3)) + np.eye(3)[labels]
    sums = correlation_sums([torch.from_numpy(scores)], torch.from_numpy(labels), 5, SingleLabel())
    expected = [pointbiserialr(labels == c, scores[:, c]).statistic for c in (0, 1)]
    assert sums["correlation"][0].tolist() == pytest.approx([*expected, 0], abs=1e-6)
    assert sums["judges"].tolist() == [1, 1, 0]  # three images are too few to send a figure of


def test_secure_aggregation_gives_the_same_plan_and_model_but_no_forecast(on_clip):
    plain, secure = (on_clip(method="fedcausal", secure_aggregation=on) for on in (False, True))
    assert plain.result["decisions"] == secure.result["decisions"] != []
    for name, array in weights_of(plain).items():
        np.testing.assert_allclose(weights_of(secure)[name], array, atol=1e-4)
    assert plain.result["forecast"]
    assert secure.result["forecast"] is None


def test_one_source_gives_no_forecast_and_says_so(on_clip, capsys):
    run = on_clip(method="fedcausal", target="blue,yellow", progress=True)
    assert run.result["forecast"] is None
    assert "no forecast for a new site" in capsys.readouterr().out


def test_a_dry_run_prints_the_plan_of_the_real_run_and_writes_nothing(on_clip, capsys):
    dry = on_clip(method="fedcausal", dry_run=True, progress=True)
    printed = capsys.readouterr().out.splitlines()
    assert not dry.folder.exists()
    assert "2 rounds of " in printed[1]
    assert printed[2:4] == on_clip(method="fedcausal").result["decisions"]


def test_a_run_prints_a_screen_with_no_line_twice(on_clip, capsys):
    run = on_clip(method="fedcausal", rounds=30, progress=True)
    printed = [line for line in capsys.readouterr().out.splitlines() if line.strip(" ─")]
    assert len(set(printed)) == len(printed) <= 24
    assert printed[-1] == f"Next: fedcausal predict {run.folder} IMAGES --out labels.csv"


def test_a_methods_own_defaults_follow_the_choice_to_tune_and_sites_are_told_so(clip):
    flags = {"method": "user_methods:Stiff", "backbone": f"open_clip:local-dir:{clip}"}
    survey = Survey(True, 2, 600, frozenset({"cpu"}), (), 1e9, {"zoom": 0.5})
    plan = make_plan(resolve(flags, is_deployed=True), survey)
    assert plan.settings.options == {"fedcausal.penalty": 7, "fedcausal.views": 3}
    assert plan.asked["fedcausal.penalty"] == plan.asked["fedcausal.views"] == "auto"
