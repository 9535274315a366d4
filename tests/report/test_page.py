"""Reports, in a real browser."""

import json
import shutil
from pathlib import Path
from urllib.request import urlopen
from xml.etree import ElementTree

import numpy as np
import pytest
from browser import WIDTHS, browsing
from PIL import Image, ImageOps
from playwright.sync_api import sync_playwright
from support import FOLDER_RUN, OFFLINE, QUICK, call_main, quick_run, save_image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedcausal_app
from fedcausal_app import InputError, RunError

CLASS, SITE, FILE = "<img src=x onerror=alert(1)>", "_<b>$a^{$", "<script>alert(2)<.png"


def numbers(folder):
    return json.loads(Path(folder, "report.json").read_text())


def facts(folder):
    return {fact["label"]: fact["value"] for fact in numbers(folder)["facts"]}


def test_the_page_of_inspect_shows_what_the_model_sees(capsys, monkeypatch):
    strip = np.zeros((40, 240, 3), np.uint8)
    strip[:, :80, 0] = 255
    save_image(f"set/{SITE}/{CLASS}/{FILE}.png", strip), save_image("set/other/plain/1.png")
    corners = {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page()
        for name, flags in {
            "default": (),
            "mlp": ("--set", "backbone=mlp", "--set", "fit=crop"),
        }.items():
            arguments = "inspect", "set", "--html", f"{name}.html", *flags
            assert call_main(capsys, monkeypatch, *arguments)[0] == 0
            page.goto(Path(f"{name}.html").absolute().as_uri())
            assert (
                page.evaluate("[...document.images].map(one => one.naturalWidth > 0)") == [True] * 2
            )
            assert page.locator("script, b, img:not([src^='data:'])").count() == 0
            assert all(
                text in page.inner_text("body") for text in (SITE, f"{CLASS}: 1", "240 × 40")
            )
            link = page.locator("figure", has_text=CLASS).locator("img").get_attribute("src")
            corners[name] = Image.open(urlopen(link)).getpixel((0, 0))[0]
        assert "the crop cuts off their ends" in page.inner_text("main")
    assert corners == pytest.approx({"default": 255, "mlp": 0}, abs=5)
    assert "exists. Give another --html" in call_main(capsys, monkeypatch, *arguments)[2]


@pytest.mark.charts
def test_it_opens_offline_at_any_width_and_names_stay_text(domains):
    odd = Path(shutil.copytree(domains, "odd"))
    for folder in odd.glob("*/two"):
        folder.rename(folder.with_name(CLASS))
    (odd / "grey").rename(odd / SITE)
    (odd / SITE / "one" / FILE).write_text("not an image")
    run = fedcausal_app.run(
        **FOLDER_RUN | {"backbone": "cnn", "report": True}, data=odd, report_images=True
    )

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page, heard = browser.new_page(), []
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(
                event, lambda what, event=event: heard.append((event, getattr(what, "url", "")))
            )
        address = (run.folder / "report.html").as_uri()
        page.goto(address)
        assert [one for one in heard if not one[1].startswith("data:")] == [("request", address)]
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("script, b, img:not([src^='data:'])").count() == 0
        assert "Skipped 1 file" in page.inner_text(".warnings")
        assert page.inner_text("dd.value") == f"{run.result['tests']['blue']['accuracy']:.1%}"
        titles = page.locator("figure h3").all_inner_texts()
        assert all(page.locator("figcaption p").all_inner_texts())
        saved = {}
        for kind in ("SVG", "PDF", "JSON"):
            with page.expect_download() as download:
                page.locator("figure", has_text="Confusion").get_by_text(kind, exact=True).click()
            saved[kind] = Path(download.value.path()).read_bytes()
        browser.close()

    assert titles == list(numbers(run)["figures"])
    expected = "by round", "ROC", "Calibration", "Shortcut", "Fisher", "redundancy", "overlap"
    expected += "Counterfactuals", "Grad-CAM", "t-SNE of inactive", "Class counts", "Megabytes"
    assert [word for word in expected if not any(word in title for title in titles)] == []
    assert ElementTree.fromstring(saved["SVG"]).tag.endswith("svg")
    assert saved["PDF"].startswith(b"%PDF")
    assert json.loads(saved["JSON"])["rows"] == [CLASS, "one", "zero"]
    assert (run.folder / "report.html").stat().st_size < 10e6


@pytest.mark.charts
def test_a_frozen_encoders_figures_wait_for_the_command(on_clip, capsys, monkeypatch):
    run = on_clip(method="caufed-clip", report=True)
    figures = numbers(run)["figures"]
    assert ("What s, z and c reveal" in figures, "Shortcut score" in figures) == (True, False)
    assert "Baseline: zero-shot" in facts(run)
    other = on_clip(method="fed3r")
    assert (
        call_main(
            capsys, monkeypatch, "report", run.folder, "--baseline", other.folder, "--pictures"
        )[0]
        == 0
    )
    assert {"Shortcut score", "Counterfactuals, test blue"} <= numbers(run)["figures"].keys()
    assert facts(run)["Baseline: fed3r"] == f"{other.result['tests']['blue']['accuracy']:.1%}"


@pytest.mark.parametrize("width", WIDTHS)
def test_it_opens_with_a_verdict_and_the_next_command(on_clip, domains, width):
    data = Path(shutil.copytree(domains, "data"))
    for path in data.glob("blue/two/*"):  # upside down and in negative
        ImageOps.flip(ImageOps.invert(Image.open(path))).save(path)
    run = on_clip(data=data, report=True)
    missed = sum(one.label != "two" for one in fedcausal_app.load(run).predict(data / "blue/two"))
    with browsing(width) as page:
        page.goto((run.folder / "report.html").as_uri())
        verdict, first = page.inner_text(".verdict"), page.locator("header p").first.inner_text()
    assert first.startswith("At blue, which took no part, the model got")
    assert f"{missed} of 20 images labelled two were missed" in first
    assert run.result["tests"]["blue"]["balanced_accuracy"] < run.result["forecast"]["low"]
    assert "is below the forecast" in first
    assert "fedcausal label RUN IMAGES" in verdict


def test_a_failed_run_has_a_report_and_so_has_one_that_is_going_on():
    with pytest.raises(RunError):
        quick_run(method="user_methods:Crash", quorum=1, report=True, out="out")
    assert "This run failed" in facts("out")
    assert "the scanner caught fire" in numbers("out")["warnings"][0]
    Path("out/error.txt").unlink()
    Path("out/rounds.jsonl").write_text('{"format": 1, "rou')
    fedcausal_app.write_report("out")
    assert "This run has not finished" in facts("out")


def test_under_differential_privacy_it_shows_nothing_of_the_sources(on_clip):
    run = on_clip(dp={"epsilon": 8})
    fedcausal_app.write_report(run)
    assert facts(run)["Differential privacy"] == "ε = 8"
    text = json.dumps(numbers(run))
    assert not any(word in text for word in ("validation", "Counterfactuals", "Class counts"))


@pytest.mark.charts
def test_a_comparison_has_a_report():
    settings = QUICK | {"clients": 2, "rounds": 1, "test_p": "0,1", "report": True}
    compared = fedcausal_app.compare(**settings, methods="fedavg,feduni", seeds="0,1")
    best = max(one["ood_average"] for one in compared.records if one["test"] == "all tests")
    assert facts(compared)["Accuracy at unseen sites"] == f"{best:.1%}"
    assert numbers(compared)["figures"]["Accuracy against p, colored-digits"].keys() == {
        "fedavg",
        "feduni",
    }


def test_a_site_draws_its_own_pictures_and_overwrites_nothing_else(trained, domains):
    page = fedcausal_app.write_report(trained.folder / "model", "report.html", domains / "blue")
    assert "Counterfactuals, blue" in numbers(".")["figures"]
    assert facts(".")["Accuracy here"] == f"{trained.result['tests']['blue']['accuracy']:.1%}"
    page.write_text("mine")
    with pytest.raises(InputError, match="is not a report of ours"):
        fedcausal_app.write_report(trained, page)
    with pytest.raises(InputError, match="There is no run"):
        fedcausal_app.write_report(domains, "other.html")


def test_tensorboard_gets_each_round_once():
    run = fedcausal_app.resume(quick_run(tensorboard=True, rounds=1), rounds=2, progress=False)
    scalars = (
        EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("validation/accuracy")
    )
    assert [one.step for one in scalars] == [1, 2]
    assert max(one.value for one in scalars) == pytest.approx(run.result["validation"]["accuracy"])


def test_it_counts_only_tested_images_and_keeps_what_is_not_its_own(domains):
    data = Path(shutil.copytree(domains, "data"))
    shutil.copytree(data / "grey", data / "blue" / "unknown")
    run = fedcausal_app.run(
        **FOLDER_RUN | {"report": True}, data=data, labels={"unknown": "ignore"}
    )
    assert facts(run)["Baseline: the commonest class"] == "33.3%"
    (data / "blue" / "one" / "00.png").unlink()
    assert (
        "have changed since the run" in fedcausal_app.write_report(run, pictures=True).read_text()
    )
    (run.folder / "report.json").write_text("{}")
    with pytest.raises(InputError, match="is not a report of ours"):
        fedcausal_app.write_report(run)
