"""What the sources decide before a run trains: the interventions, the views, and what to tune."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image, ImageOps
from support import final_hash, write_domains

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.methods.decisions import decide
from fedcausal_app.methods.scouting import Findings, label_survives
from fedcausal_app.planning.presets import resolve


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
    run = on_clip(method="fedcausal", data=relabelled(domains, classes), tune="lora", rounds=4)
    assert "mirror" not in families_of(run)
    assert families_of(run).get("rotation") != "rotation"
    assert "gamma" in families_of(run)
    assert run.result["tests"]["blue"]["accuracy"] > 0.8


@pytest.mark.parametrize("depth", [0.05, 0.15])
def test_where_colour_is_the_label_it_survives(on_clip, domains, depth):
    def tint(*gains):
        return lambda x: Image.fromarray(((60 + 0.7 * np.asarray(x)) * gains).astype(np.uint8))

    classes = {"warm": tint(1, 1 - depth, 1 - 2 * depth), "cold": tint(1 - 2 * depth, 1 - depth, 1)}
    run = on_clip(method="fedcausal", data=relabelled(domains, classes), tune="lora", rounds=4)
    assert families_of(run).get("stain") != "stain"
    if depth == 0.05:
        assert "sees too little of the label" in run.result["decisions"][0]
    else:
        assert "blur" in families_of(run)
        assert run.result["tests"]["blue"]["accuracy"] > 0.75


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
    for path in sorted(data.glob("grey/one/*"))[:12]:  # so that the frozen encoder is not perfect
        path.rename(data / "grey" / "two" / f"one-{path.name}")
    run = on_clip(method="fedcausal", data=data, progress=True, report=True)
    output, page = capsys.readouterr().out, (run.folder / "report.html").read_text()
    assert (run.result["tune"], run.result["frozen"]) == ("lora", False)
    for text in (
        "tune=lora: the frozen encoder",
        "on left-out sources",
        "Training will take about",
    ):
        assert text in output
        assert text in page
    forecast = run.result["forecast"]["score"]
    assert 0.5 < forecast < run.result["validation"]["balanced_accuracy"]
    assert f"At a new site, expect about {forecast:.0%}" in output
    assert "Forecast for a new site" in page

    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (stored["tune"], stored["rounds"], stored["lr"]) == ("lora", 2, 7e-4)  # ours, and LoRA's
    again = fedcausal_app.run(config=run.folder / "config.yaml", progress=False, report=False)
    assert (final_hash(again), again.result["decisions"]) == (final_hash(run), [])
    assert fedcausal_app.resume(run, rounds=3, progress=False).result["decisions"]
    assert on_clip(method="fedcausal", data=data, frozen=True).result["tune"] == "head"


@pytest.mark.parametrize(
    ("score", "seconds", "images", "tune", "why"),
    [
        (0.6, 0.1, 300, "lora", "will take about 8 min"),
        (0.97, 0.1, 300, "head", "little to gain"),
        (0.6, 1.0, 300, "head", "too much work for the sites' hardware"),
        (0.6, 0.1, 50, "head", "100 training images are too few"),
    ],
)
def test_the_choice_follows_scores_and_hardware(clip, score, seconds, images, tune, why):
    settings = resolve({"data": "images", "backbone": f"open_clip:local-dir:{clip}"})
    found = Findings(True, score, nominal_seconds=seconds, measured_seconds=0.1)
    decided = decide(settings, {"tune"}, found, [images] * 2)
    assert decided.settings == {"tune": tune}
    assert why in decided.reasons[0]


def test_without_a_source_to_leave_out_there_is_no_forecast(on_clip):
    for settings in ({"target": "blue,yellow"}, {"secure_aggregation": True}):
        result = on_clip(method="fedcausal", **settings).result
        assert result["forecast"] is None
        assert "validation images" in result["decisions"][0]
