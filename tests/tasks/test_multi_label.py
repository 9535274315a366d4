"""Several findings for an image, from the label file to the served model."""

import csv
import io
import json
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from browser import browsing
from fastapi.testclient import TestClient
from PIL import Image
from served import serving
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score, roc_auc_score
from support import QUICK, SITES, Profiled, final_hash, run_on_grid, weights_of

import fedcausal_app
from fedcausal_app.datasets import Split, read_collection
from fedcausal_app.datasets.splits.partitions import without_telling_examples
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.multi_label import rankings, score_test
from fedcausal_app.inference.serving.routes import create_app
from fedcausal_app.methods import closed_form, registry
from fedcausal_app.models.classifier import to_arrays
from fedcausal_app.planning.resolve import given_settings
from fedcausal_app.tasks import MultiLabel

FINDINGS = ["corner", "dot", "stripe"]
RUN = QUICK | {"finding": "all", "target": "blue", "backbone": "mlp", "image_size": 8, "lr": 0.003}


def write_table(path, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Noise with bright marks. `grey` does not record `dot`, though its images have them."""
    root, rng = tmp_path_factory.mktemp("findings"), np.random.default_rng(0)
    places = [np.s_[:5, :5], np.s_[10:14, 2:6], np.s_[:, 11:14]]
    rows = [["path", "site", *FINDINGS]]
    for site in SITES:
        (root / site).mkdir()
        for number in range(150):
            pixels = rng.integers(0, 110, (16, 16, 3), np.uint8)
            present = rng.random(3) < (0.5, 0.2, 0.35)
            for place in np.flatnonzero(present):
                pixels[places[place]] += 130
            Image.fromarray(pixels).save(root / site / f"{number}.png")
            rows.append([f"{site}/{number}.png", site, *present.astype(int)])
            rows[-1][3] = "" if site == "grey" else rows[-1][3]
        write_table(root / f"{site}.csv", [rows[0], *rows[-150:]])
    return write_table(root / "labels.csv", rows)


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "run"
    return fedcausal_app.run(**RUN | {"report": True}, data=table, out=out)


def findings_in(rows, **settings):
    for name in "abc":
        Image.new("L", (4, 4)).save(f"{name}.png")
    flags = {"data": write_table("labels.csv", rows), "finding": "all"} | settings
    records = read_collection(given_settings(flags)).records
    return {record.image.stem: dict(record.findings) for record in records}


@pytest.mark.parametrize(
    "text",
    [
        "path,x,y,sex a.png,1,1,0 b.png,0,1,1 c.png,0,0,1",
        "path,x,y,No_Finding a.png,yes,1.0,0 b.png,no,1.0,0 c.png,no,0.0,1",
        "path,labels,smoker,inpatient a.png,x|y,1,0 b.png,y,0,1 c.png,No_Finding,1,1",
        "path,tags a.png,['x';'y'] b.png,['y'] c.png,[]",
        "path,finding a.png,x a.png,y b.png,y c.png,none",
        "path,finding,label a.png,x,1 a.png,y,1 b.png,x,0 b.png,y,1 c.png,x,0 c.png,y,0",
        "path,finding,status a.png,x,present a.png,y,present b.png,x,absent b.png,y,present "
        "c.png,x,absent c.png,y,absent",
        "path,class,xmin,difficult a.png,x,3,0 a.png,y,4,1 b.png,y,5,0 c.png,none,,0",
        "path,finding,class_id a.png,x,0 a.png,y,1 b.png,y,1 c.png,none,0",
        "path,label a.png,x/y b.png,y c.png,none",
        "path,reader,x,y a.png,1,1,1 a.png,2,1,1 a.png,3,0,1 b.png,1,0,1 c.png,1,0,0",
        "path,reader,label a.png,1,x|y a.png,2,x|y a.png,3,y b.png,1,y c.png,1,none",
    ],
)
def test_each_way_to_write_findings_gives_the_same(text):
    both, one, none = ({"x": x, "y": y} for x, y in [(True, True), (False, True), (False, False)])
    assert findings_in([line.split(",") for line in text.split()]) == {
        "a": both,
        "b": one,
        "c": none,
    }


def rows_of(text):
    return [line.split(",") for line in text.split()]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("path,finding,present a.png,x,0 b.png,y,1 c.png,z,0", {"x": False}),
        ("path,label a.png,x/z|y b.png,y c.png,none", {"x/z": True, "y": True}),
        ("path,label a.png,x?|y b.png,x c.png,none", {"y": True}),
        ("path,label a.png,unknown b.png,x|y c.png,none", None),
        ("path,x,Devices a.png,0,1 b.png,1,0 c.png,1,1", {"x": False, "Devices": True}),
    ],
)
def test_a_cell_says_no_more_than_it_says(text, first):
    assert findings_in(rows_of(text)).get("a") == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,finding,seen a.png,x,1 a.png,y,0 b.png,x,0 b.png,y,1", "call it 'present'"),
        ("path,label,visit,portable a.png,x,0,1 b.png,y,1,0", "columns.label=visit,portable"),
    ],
)
def test_a_table_that_reads_in_two_ways_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        findings_in(rows_of(text))


def test_blank_and_uncertain_cells_are_unknown():
    rows = [
        ["path", "x", "y", "z"],
        ["a.png", "", -1, 1],
        ["b.png", 0, 1, ""],
        ["c.png", "", "", ""],
    ]
    assert findings_in(rows) == {"a": {"z": True}, "b": {"x": False, "y": True}}
    assert findings_in(rows, uncertain="positive", finding=["Y", "z"])["a"] == {
        "y": True,
        "z": True,
    }
    assert findings_in(rows, labels={"y": "x"})["b"] == {"x": True}
    with pytest.raises(InputError, match="Unknown finding 'w'"):
        findings_in(rows, finding="x,w")


def test_a_site_whose_lists_never_name_a_finding_does_not_record_it():
    rows = [
        ["path", "site", "label"],
        ["a.png", "n", "x|y"],
        ["b.png", "n", "x"],
        ["c.png", "s", "x"],
    ]
    found = findings_in(rows)
    assert (found["b"], found["c"]) == ({"x": True, "y": False}, {"x": True})


def test_a_finding_that_is_never_absent_stops_the_run(table):
    header, *rows = csv.reader(table.open())
    rows = [[str(table.parent / row[0]), *row[1:4], row[4].strip("0")] for row in rows]
    with pytest.raises(InputError, match="without 'stripe', and a blank cell means unknown"):
        fedcausal_app.run(**RUN, data=write_table("ones.csv", [header, *rows]))


def test_rankings_agree_with_scikit_learn_under_ties_and_weights():
    rng = np.random.default_rng(0)
    scores, truth = rng.integers(0, 12, 200) / 12, rng.integers(-1, 2, 200)
    units, counts = rng.integers(0, 40, 200), rng.integers(0, 4, (40, 5))
    for found, weights in zip(rankings(scores, truth, units, counts).T, counts.T, strict=True):
        given = truth[truth >= 0], scores[truth >= 0]
        weighted = {"sample_weight": weights[units][truth >= 0]}
        expected = roc_auc_score(*given, **weighted), average_precision_score(*given, **weighted)
        assert found == pytest.approx(expected)


def test_intervals_count_patients_and_small_findings_are_hidden():
    rng = np.random.default_rng(0)
    labels = np.c_[rng.integers(0, 2, 60), np.arange(60) < 3]
    logs = -np.logaddexp(0, -labels - rng.normal(size=(60, 2))).astype(np.float32)

    def width(repeats, units):
        tiled = (np.tile(each, (repeats, 1)) for each in (logs, labels))
        return np.ptp(score_test(*tiled, units, "ab")["findings"]["a"]["auc_interval"])

    assert width(5, np.tile(np.arange(60), 5)) == pytest.approx(width(1, np.arange(60)))
    assert width(5, np.arange(300)) < 0.6 * width(1, np.arange(60))
    hidden = score_test(logs, labels, np.arange(60), "ab", least=5)
    assert [*hidden["findings"]] == ["a"]
    assert hidden["auc"] == pytest.approx(roc_auc_score(labels[:, 0], logs[:, 0]))


def test_the_closed_form_is_a_ridge_regression_on_each_findings_known_images():
    inputs, labels = torch.randn(80, 6), torch.randint(-1, 2, (80, 3))
    problems = MultiLabel().problems(labels, 3)
    weights = [1 + problem.labels.float() for problem in problems]
    sums = to_arrays(closed_form.moments_of_task(inputs, problems, weights, [6]))
    head = closed_form.solve_task(MultiLabel(), sums, penalty=2)
    for row, column, weight in zip(head, labels.T, weights, strict=True):
        x, y, w = inputs[column >= 0].numpy(), 2 * column[column >= 0].numpy() - 1, weight.numpy()
        alpha = 2 * np.cov(x.T, aweights=w, ddof=0).diagonal().mean() * w.sum()
        fit = Ridge(alpha).fit(x, y, w)
        assert row.numpy() == pytest.approx([*fit.coef_, fit.intercept_], abs=1e-4)


def test_the_loss_ignores_the_unknown_and_balances_the_rest():
    labels = torch.tensor([[1, -1]] * 300 + [[0, -1]] * 2700)
    logits = torch.zeros(3000, 2, requires_grad=True)
    MultiLabel().at_site(labels.numpy()).loss(logits, labels).backward()
    assert not logits.grad[:, 1].any()
    assert -logits.grad[:300, 0].sum() / logits.grad[300:, 0].sum() == pytest.approx(1, rel=0.02)


def test_a_run_learns_each_finding_and_reports_it(run, table):
    result = run.result
    test = result["tests"]["blue"]
    assert (result["task"], result["classes"], test["count"]) == ("multi-label", FINDINGS, 150)
    assert test["auc"] == pytest.approx(np.mean([test["findings"][n]["auc"] for n in FINDINGS]))
    assert test["auc_interval"][0] < test["auc"]
    # Had `grey`'s blanks counted as absent, half of the dots would have taught the opposite.
    assert all(scores["sensitivity"] > 0.9 for scores in test["findings"].values())
    assert test["balanced_accuracy"] > 0.9
    assert [*result["validation"]["findings"]] == FINDINGS
    assert not result["warnings"]
    page = (run.folder / "report.html").read_text()
    assert "beats guessing on 3 of 3 findings" in page
    assert "AUC at sources" in page

    again = fedcausal_app.evaluate(run, table.with_name("blue.csv"), by="site")
    for name in FINDINGS:
        for key, value in test["findings"][name].items():
            assert again["findings"][name][key] == pytest.approx(value, abs=1e-6)
    assert "stripe" in again._repr_html_()
    page = fedcausal_app.write_report(run, images=table.with_name("blue.csv"))
    assert "Weakest finding" in page.read_text()


def test_inspect_counts_each_finding_and_what_is_unknown(table, succeed):
    summary = fedcausal_app.inspect(table, finding="all", html="data.html")
    assert summary["verdict"]["ready"]
    assert summary["unknown"]["grey"] == {"corner": 0, "dot": 150, "stripe": 0}
    assert "0 (150 unknown)" in succeed("inspect", table, "--set", "finding=all")


def test_predict_serve_and_onnx_agree(run, table, succeed):
    folder, model = table.with_name("blue"), fedcausal_app.load(run)
    rows = list(csv.DictReader(io.StringIO(succeed("predict", run.folder, folder))))
    assert model.thresholds["dot"] < model.thresholds["corner"]  # the rarer has the lower
    for row in rows:
        present = [name for name in FINDINGS if float(row[name]) >= model.thresholds[name]]
        assert row["label"] == "|".join(present)
    row = next(row for row in rows if "|" in row["label"])
    probabilities = [float(row[name]) for name in FINDINGS]

    with TestClient(create_app(model), "http://localhost") as client:
        answer = client.post("/predict", content=Path(row["path"]).read_bytes()).json()
        assert 'fedcausal_predictions_total{label="dot"}' in client.get("/metrics").text
    assert answer["findings"] == row["label"].split("|")
    assert [answer["probabilities"][n] for n in FINDINGS] == pytest.approx(probabilities, abs=1e-5)

    session = onnxruntime.InferenceSession(fedcausal_app.export(run, "model.onnx"))
    pixels = np.asarray(Image.open(row["path"]))[None]
    exported, label = session.run(["probabilities", "label"], {"images": pixels})
    assert exported[0] == pytest.approx(probabilities, abs=1e-3)
    assert np.array(FINDINGS)[label[0] == 1].tolist() == answer["findings"]


def test_the_page_shows_the_findings(run, table):
    path, *_ = next(r for r in csv.reader(table.open()) if r[1:] == ["blue", "1", "0", "1"])
    with serving("serve", str(run.folder), "--port", "0") as address, browsing(360) as page:
        page.goto(f"http://{address}")
        page.set_input_files("#file", table.parent / path)
        page.wait_for_selector("article table", state="attached")
        assert "from " in page.text_content("article table")
        assert "these findings" in page.inner_text("#about")


def test_calibrate_gives_each_finding_its_own_promise(run, table):
    site = table.with_name("blue.csv")
    model = fedcausal_app.calibrate(run, site, "site", sensitivity=0.93)  # which needs 42 positives
    fits = {fit.name: fit for fit in model.site.summary.findings}
    assert [name for name in FINDINGS if fits[name].threshold_set_on] == ["corner", "stripe"]
    assert "Nothing is promised of dot." in model.sentences()
    scores = model.evaluate(site)["findings"]
    assert all(scores[name]["sensitivity"] >= 0.93 for name in ("corner", "stripe"))
    assert all(scores[name]["specificity"] > 0.9 for name in FINDINGS)
    with pytest.raises(InputError, match=r"needs 42 .* lack: dot"):
        fedcausal_app.calibrate(run, site, "other", sensitivity=0.93, positive="dot,corner")


def test_without_labels_or_shares_a_finding_keeps_its_answers(run, table):
    folder = table.with_name("blue")
    model = fedcausal_app.calibrate(run, folder, "site", shares="corner=50%")
    before, after = (each.predict(folder) for each in (fedcausal_app.load(run), model))
    for old, new in zip(before, after, strict=True):
        assert new.probabilities[1:] == pytest.approx(old.probabilities[1:], abs=1e-4)
        assert set(new.findings) - {"corner"} == set(old.findings) - {"corner"}


def test_secure_sums_and_resuming_give_the_same_model(run, table):
    secure = fedcausal_app.run(**RUN, data=table, secure_aggregation=True, out="secure")
    for name, array in weights_of(run).items():
        assert weights_of(secure)[name] == pytest.approx(array, abs=1e-3)
    assert secure.result["validation"]["auc"] == pytest.approx(run.result["validation"]["auc"])
    fedcausal_app.run(**RUN | {"rounds": 1}, data=table, out="short")
    assert final_hash(fedcausal_app.resume("short", rounds=2, progress=False)) == final_hash(run)


@pytest.mark.parametrize("secure", [True, False])
def test_deployed_sites_tell_the_server_the_task(table, secure):
    own = {"finding": "all", "classes": FINDINGS}
    grid = Profiled(
        table.parent, **{n: own | {"data": str(table.with_name(f"{n}.csv"))} for n in SITES}
    )
    settings = {key: value for key, value in RUN.items() if key != "finding"}
    flags = {"data": "at-sites", "classes": FINDINGS, "secure_aggregation": secure}
    result = run_on_grid(grid, **settings, **flags)[0].result
    assert (result["task"], result["secure_aggregation"]) == ("multi-label", secure)
    assert result["tests"]["blue"]["auc"] > 0.95
    grid.sites[1]._held[1].score_model()
    (scores,) = Path("state-grey").glob("models/*/scores.json")
    assert [*json.loads(scores.read_text())["scores"]["findings"]] == ["corner", "stripe"]


def test_a_server_cannot_make_a_site_read_other_columns(table):
    own = {"finding": "corner", "classes": ["corner", "no corner"]}
    grid = Profiled(
        table.parent, **{n: own | {"data": str(table.with_name(f"{n}.csv"))} for n in SITES}
    )
    with pytest.raises(InputError, match="is for task=single-label"):
        run_on_grid(grid, **RUN, data="at-sites", task="multi-label", classes=own["classes"])


def test_no_difference_of_a_sites_sums_describes_under_five_images():
    rng = np.random.default_rng(0)
    labels = (rng.random((200, 4)) < (0.5, 0.3, 0.3, 0.02)).astype(int)
    labels[:, 2], labels[:2, 2], labels[7, 0] = labels[:, 1], 1 - labels[:2, 1], -1
    kept = without_telling_examples(Split(None, np.arange(200), labels), 5)
    assert sorted(set(range(200)) - set(kept.rows)) == [0, 1, 7]
    assert (kept.labels[:, 3] == -1).all()
    sets = [*(kept.labels == 0).T, *(kept.labels == 1).T, *(kept.labels >= 0).T]
    assert not any(0 < np.sum(a ^ b) < 5 for a, b in combinations(sets, 2))


@pytest.mark.parametrize("method", registry.METHODS)
def test_a_method_learns_findings_or_refuses_before_it_starts(method, table):
    settings = RUN | {"method": method, "rounds": 4, "local_steps": 10}
    if method in (
        "fedcausal",
        "fedavg",
        "fedprox",
        "scaffold",
        "moon",
        "fedsam",
        "feddg-ga",
        "fedomg",
    ):
        assert fedcausal_app.run(**settings, data=table).result["tests"]["blue"]["auc"] > 0.85
    else:
        with pytest.raises(InputError, match=f"{method} cannot do task=multi-label"):
            fedcausal_app.run(**settings, data=table)


def test_differential_privacy_protects_sites_and_refuses_images(table):
    with pytest.raises(InputError, match="unit=image cannot do a multi-label task"):
        fedcausal_app.run(**RUN, data=table, frozen=True, dp={"epsilon": 8, "unit": "image"})
    run = fedcausal_app.run(**RUN | {"report": True}, data=table, dp={"epsilon": 5000})
    assert run.result["privacy"]["unit"] == "site"
    assert set(fedcausal_app.load(run).thresholds.values()) == {0.5}
    assert (run.folder / "report.html").exists()


def test_a_pretrained_encoder_is_vetted_and_tuned_on_findings(table, clip):
    settings = RUN | {"backbone": f"open_clip:local-dir:{clip}", "image_size": None, "lr": None}
    result = fedcausal_app.run(**settings, data=table).result
    assert result["tune"] == "lora"
    assert result["tests"]["blue"]["auc"] > 0.7
    assert "zero_shot" not in result


def test_a_comparison_has_its_baselines_and_its_report(table):
    shutil.copytree(table.parent, "data")
    methods = ["fedcausal", "local", "pooled"]
    comparison = fedcausal_app.compare(
        **RUN | {"report": True}, data="data/labels.csv", methods=methods
    )
    assert not comparison.failed
    assert "Average precision" in (comparison.folder / "report.html").read_text() + "".join(
        path.read_text() for path in comparison.folder.glob("*.md")
    )
