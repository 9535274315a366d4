"""The pages of `serve`, `label` and `evaluate --html`, in a real browser."""

import csv
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pydicom.examples
import pytest
from browser import WIDTHS, browsing
from deployed import wait_for
from fastapi.testclient import TestClient
from PIL import Image, ImageOps
from playwright.sync_api import expect
from served import serving
from support import CLASSES, FOLDER_RUN, noise, save_image

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app._flower.environment import free_port
from fedcausal_app.inference.labelling import Labelling
from fedcausal_app.inference.serving import label_routes, routes

TOKEN = "0123456789abcdef"
DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) {
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    }
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
NGINX = """daemon off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
    location /model/ {{ proxy_pass http://{address}/; client_max_body_size 100k; }}
  }}
}}"""


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    (token := tmp_path_factory.mktemp("served") / "token").write_text(TOKEN)
    with serving(
        "serve", str(trained.folder), "--port", "0", "--token-file", str(token)
    ) as address:
        yield address


@contextmanager
def tls_proxy(address):
    port = free_port()
    Path("nginx.conf").write_text(NGINX.format(port=port, address=address))
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    subprocess.run(["openssl", *request.split()], check=True, capture_output=True)
    command = [shutil.which("nginx") or "/usr/sbin/nginx", "-p", ".", "-c", "nginx.conf"]
    with subprocess.Popen([*command, "-e", "stderr", "-g", "master_process off;"]) as nginx:
        try:
            wait_for(Path("nginx.pid").exists)
            yield f"https://127.0.0.1:{port}/model/"
        finally:
            nginx.terminate()


def drop(page, *paths):
    page.evaluate(DROP, [[Path(path).name, list(Path(path).read_bytes())] for path in paths])
    return page.locator("article")


def pixels_of(picture):
    return np.asarray(Image.open(urlopen(picture.get_attribute("src"))))


def sign_in(page, address):
    page.goto(address)
    page.fill("#token", TOKEN)
    page.press("#token", "Enter")
    expect(page.locator("#about")).to_contain_text("and no other: one, two, zero")


@pytest.mark.parametrize("width", WIDTHS)
def test_behind_a_tls_proxy_each_dropped_file_gets_its_answer(server, trained, domains, width):
    paths = [domains / "grey" / name / f"0{n}.png" for n, name in enumerate([*CLASSES, "one"])]
    paths.append(shutil.copy(domains / "grey/two/07.png", "<b>.png"))
    with tls_proxy(server) as address, browsing(width) as page:
        page.goto(address)
        cards = drop(page, *paths)
        expect(cards.last).to_contain_text("Enter the token above")
        page.fill("#token", TOKEN)
        page.press("#token", "Enter")
        expect(cards.locator("h2")).to_have_text(
            [
                f"{one.label}, {one.confidence:.1%}"
                for one in fedcausal_app.load(trained).predict(paths)
            ]
        )
        expect(cards.last).to_contain_text("<b>.png")
        score = trained.result["tests"]["blue"]["balanced_accuracy"]
        for text in (f"accuracy was {score:.0%}", "in the test at blue", "not calibrated to this"):
            expect(page.locator("#about")).to_contain_text(text)
        page.set_input_files("#file", save_image("large.png", noise(0, (400, 400))))
        expect(cards.first).to_contain_text("too large for the server's proxy")


def test_what_shows_nothing_gets_no_answer_and_deep_files_get_a_picture(server, domains):
    digit = np.asarray(Image.open(domains / "grey/two/00.png").convert("L"))
    flawed = {
        "is blank": [np.full((32, 32), level, np.uint8) for level in (0, 255)],
        "is noise": [noise(0)],
        "only 1 × 1": [noise(0, (1, 1))],
    }
    with browsing() as page:
        sign_in(page, f"http://{server}")
        for reason, images in flawed.items():
            for pixels in images:
                card = drop(page, save_image("flawed.png", pixels)).first
                expect(card).to_contain_text(
                    f"No answer. This image {'has ' * ('1' in reason)}{reason}"
                )
        expect(page.locator("h2")).to_have_count(0)
        deep = save_image("deep.png", digit.astype(np.uint16) * 16)
        for path in (save_image("a.tiff", digit), deep, pydicom.examples.get_path("ct")):
            card = drop(page, path).first
            expect(card.locator("img")).to_be_visible()
            assert np.ptp(pixels_of(card.locator("img"))) > 100
        Path("notes.txt").write_text("no image")
        expect(drop(page, "notes.txt").first).to_contain_text("Cannot read the upload")


def test_a_server_that_hangs_or_has_stopped_says_so_and_can_be_tried_again(server, domains):
    with browsing() as page:
        page.add_init_script("{ const real = AbortSignal.timeout; "
            "AbortSignal.timeout = time => real(window.isHasty ? 100 : time); }")  # fmt: skip
        sign_in(page, f"http://{server}")
        page.route("**/predict*", lambda route: route.abort())
        card = drop(page, domains / "grey/two/00.png").first
        expect(card).to_contain_text("It may have been stopped")
        page.route("**/predict*", lambda route: None)
        page.evaluate("window.isHasty = true")
        card.get_by_text("Try again", exact=True).click()
        expect(card).to_contain_text("did not answer within 20 seconds")
        page.evaluate("window.isHasty = false")
        page.unroute_all()
        card.get_by_text("Try again", exact=True).click()
        expect(card.locator("h2")).to_contain_text("two")


def answers_of(model, paths):
    with TestClient(routes.create_app(fedcausal_app.load(model)), "http://localhost") as client:
        answers = [client.post("/predict", content=path.read_bytes()).json() for path in paths]
        return client.get("/about").json(), answers


def test_a_model_that_only_guesses_says_so_until_labels_have_mended_it(domains):
    data = Path(shutil.copytree(domains, "data"))
    for old, new in [("one", "x"), ("two", "one"), ("zero", "two"), ("x", "zero")]:
        (data / "blue" / old).rename(data / "blue" / new)
    run, paths = fedcausal_app.run(**FOLDER_RUN, data=data), [data / "blue/two/00.png"]
    about, (answer,) = answers_of(shutil.copytree(run.folder / "model", "copy"), paths)
    assert "no better than guessing in the test at blue" in about["cautions"][0]
    assert "no better than guessing" in answer["doubt"]
    about, (answer,) = answers_of(fedcausal_app.calibrate(run, data / "blue", "mended"), paths)
    assert (about["cautions"], answer["doubt"], answer["label"]) == ([], None, "two")


def test_a_label_that_is_not_the_likeliest_is_explained(trained, domains):
    goals = {"positive": "two", "sensitivity": 0.5, "confidence": 0.5}
    model = fedcausal_app.calibrate(trained, domains / "blue", "model", **goals)
    answers = answers_of(model, sorted(domains.glob("blue/two/*")))[1]
    odd = [one["confidence"] < max(one["probabilities"].values()) for one in answers]
    assert any(odd)
    assert ["to find 50% of all two" in (one["reason"] or "") for one in answers] == odd


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_a_person_labels_by_key_and_by_touch_and_calibrates(trained, domains, succeed):
    paths, model = sorted(domains.glob("blue/*/*")), fedcausal_app.load(trained)
    Path("new site").mkdir()
    truths = {f"new site/{n}.png": path.parent.name for n, path in enumerate(paths)}
    for name, path in zip(truths, paths, strict=True):
        shutil.copy(path, name)
    Path("new site/broken.png").write_text("no image")
    read = zip(model.read(paths), truths.values(), strict=True)
    truth_of = {image.pixels.transpose(1, 2, 0).tobytes(): truth for image, truth in read}
    arguments = (
        "label",
        str(trained.folder),
        "new site",
        "--out=labels.csv",
        "--count=12",
        "--port=0",
    )

    def label(page, numbers, choose):
        for number in numbers:
            expect(page.locator("#progress")).to_contain_text(f"Image {number} of 12")
            page.wait_for_function("() => !isBusy")
            choose(truth_of[pixels_of(page.locator("#picture")).tobytes()])

    with serving(*arguments) as address, browsing() as page:
        page.goto(f"http://{address}")
        label(page, [1], lambda _: page.keyboard.press("s"))
        expect(page.locator("#progress")).to_contain_text("skipped")
        label(page, range(1, 7), lambda name: page.keyboard.press(str(CLASSES.index(name) + 1)))
        expect(page.locator("#progress")).to_contain_text("Image 7 of 12")
    assert [bool(row["label"]) for row in rows_of("labels.csv")] == [False, *[True] * 6]

    resaved = Path("labels.csv").read_text().replace(",", ";")  # as Excel does in many countries
    Path("labels.csv").write_text(resaved, encoding="utf-8-sig", newline="\r\n")
    with serving(*arguments) as address, browsing(360) as page:
        page.goto(f"http://{address}")
        label(page, [7], lambda _: page.tap("#undo"))
        label(page, range(6, 13), lambda name: page.get_by_role("button", name=name).tap())
        expect(page.locator("#done")).to_contain_text("labels.csv --out site-model")
    rows = rows_of("labels.csv")
    assert [row["label"] for row in rows[1:]] == [truths[row["path"]] for row in rows[1:]]
    said = succeed("calibrate", trained.folder, "labels.csv", "--out", "site-model")
    assert "on 12 labelled and 48 unlabelled images" in said


def test_labelling_is_guarded_and_loses_no_file(trained, domains):
    model, out = fedcausal_app.load(trained), Path("labels.csv")
    out.write_text("path,label\nmine.png,one\n")
    with pytest.raises(InputError, match="Give another --out"):
        Labelling(model, domains / "blue", out, 30)
    out.unlink()
    at_source = Labelling(model, domains / "grey", Path("source.csv"), 30)
    while at_source.current():
        at_source.answer("one")
    assert at_source.labelled == 12  # the others trained
    app = label_routes.create_app(Labelling(model, domains / "blue", out, 30), "")
    with TestClient(app, "http://localhost") as client:

        def answer(step, label="one", **headers):
            sent = {"step": step, "label": label}
            return client.post("/answer", json=sent, headers=headers).status_code

        assert client.get("/state", headers={"Host": "other.example"}).status_code == 403
        statuses = [
            answer(0, Origin="http://other.example"),
            answer(0, "ten"),
            answer(0),
            answer(0),
        ]
        assert (statuses, len(rows_of(out))) == ([403, 400, 200, 400], 1)
        out.write_text("edited")
        assert (answer(1), out.read_text()) == (400, "edited")


@pytest.mark.parametrize("width", WIDTHS)
def test_wrong_labels_lead_the_page_of_errors_where_the_model_errs_too(
    trained, domains, succeed, width
):
    wrong = {"one/03.png": "two", "two/11.png": "zero", "zero/07.png": "one"}
    rows = ["path,label"]
    for path in sorted(domains.glob("blue/*/*")):
        name = f"{path.parent.name}/{path.name}"
        negative = ImageOps.invert(ImageOps.autocontrast(Image.open(path).convert("L")))
        save_image(name, np.asarray(negative))
        rows.append(f"{name},{wrong.get(name, path.parent.name)}")
    Path("labels.csv").write_text("\n".join(rows))
    succeed("evaluate", trained.folder, "labels.csv", "--html", "errors.html")
    labels = dict(row.split(",") for row in rows[1:])
    answers = zip(labels, fedcausal_app.load(trained).predict(list(labels)), strict=True)
    errors = [name for name, answer in answers if answer.label != labels[name]]
    with browsing(width) as page:
        page.goto(Path("errors.html").absolute().as_uri())
        shown = page.evaluate("[...document.images].map(one => one.naturalWidth && one.alt)")
        assert f"got {60 - len(errors)} of 60 images right" in page.inner_text(".verdict")
    assert (sorted(shown), len(errors) > 15) == (errors, True)
    assert wrong.keys() & errors
    assert wrong.keys() & errors <= {*shown[:3]}
