"""A real server on loopback, with real clients."""

import base64
import http.client
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pydicom.examples
import pytest
import tritonclient.http as triton
import uvicorn
from fastapi.testclient import TestClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from served import serving
from support import CLASSES, call_main, contents, noise, save_image
from tritonclient.utils import InferenceServerException

import fedcausal_app
from fedcausal_app.inference.serving import guard
from fedcausal_app.inference.serving.routes import create_app

TOKEN = "0123456789abcdef"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def model(trained, domains, tmp_path_factory):
    out = tmp_path_factory.mktemp("served") / "model"
    return fedcausal_app.calibrate(trained, domains / "blue", out, coverage=0.9)


@pytest.fixture(scope="module")
def server(model):
    """The server's address. When it has stopped, it must have written nothing."""
    folder = model.folder.parent
    (folder / "token").write_text(f"{TOKEN}\r\n")
    before = contents(folder)
    with serving("serve", "model", "--port", "0", "--token-file", "token", cwd=folder) as address:
        yield address
    assert contents(folder) == before


@pytest.fixture
def client(server):
    with httpx.Client(base_url=f"http://{server}", headers=HEADERS, trust_env=False) as client:
        yield client


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {one.name: one.value for family in families for one in family.samples}


def test_concurrent_requests_get_their_own_answers_and_show_in_the_metrics(client, model, domains):
    paths, before = sorted(domains.glob("blue/*/*")), metrics(client)
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda p: client.post("/predict", content=p.read_bytes()), paths))
    for answer, expected in zip(found, model.predict(paths), strict=True):
        assert answer.json()["label"] == expected.label in answer.json()["set"]
        assert answer.json()["confidence"] == pytest.approx(expected.confidence, abs=1e-5)
    after = metrics(client)
    assert after["fedcausal_batches_total"] - before["fedcausal_batches_total"] < len(paths)
    assert after["fedcausal_drift"] == 0
    for seed in range(60):
        client.post("/predict", content=save_image("noise.png", noise(seed)).read_bytes())
    assert metrics(client)["fedcausal_drift"] == 1


def test_dicom_is_read_as_predict_reads_it(client, model):
    path = Path(pydicom.examples.get_path("ct"))
    answer = client.post("/predict", content=path.read_bytes()).json()
    assert answer["confidence"] == pytest.approx(model.predict(path)[0].confidence, abs=1e-5)


def test_tritons_client_can_use_it(server, model, domains):
    client, paths = triton.InferenceServerClient(server), sorted(domains.glob("blue/*/00.png"))
    assert (client.is_server_live(), client.is_model_ready("cells")) == (True, True)
    assert client.get_server_metadata()["version"] == fedcausal_app.__version__
    described = client.get_model_metadata("cells", headers={**HEADERS})
    files = np.array([path.read_bytes() for path in paths], object)
    forms = [
        ("BYTES", files, True),
        ("BYTES", np.array([base64.b64encode(file) for file in files], object), False),
        *(("UINT8", np.stack([*map(Image.open, paths)]), binary) for binary in (True, False)),
    ]
    expected = [one.probabilities for one in model.predict(paths)]
    for datatype, array, binary in forms:
        tensor = triton.InferInput(described["inputs"][0]["name"], list(array.shape), datatype)
        tensor.set_data_from_numpy(array, binary)
        result = client.infer("cells", [tensor], headers={**HEADERS})
        np.testing.assert_allclose(result.as_numpy("probabilities"), expected, atol=1e-5)
        assert list(result.as_numpy("label")) == [name.encode() for name in CLASSES]
        assert result.as_numpy("set").diagonal().all()
    plain = [triton.InferRequestedOutput("label", False), triton.InferRequestedOutput("confidence")]
    result = client.infer("cells", [tensor], outputs=plain, headers={**HEADERS})
    assert result.get_output("label")["data"] == CLASSES
    assert result.get_output("confidence")["parameters"] == {"binary_data_size": 4 * len(paths)}
    with pytest.raises(InferenceServerException, match="output 'logits'"):
        client.infer(
            "cells", [tensor], outputs=[triton.InferRequestedOutput("logits")], headers={**HEADERS}
        )
    client.close()


def test_a_models_fault_is_json_and_is_counted(model, domains, monkeypatch):
    image = (domains / "blue/one/00.png").read_bytes()
    app, address = create_app(model), "http://127.0.0.1"
    with TestClient(app, address, raise_server_exceptions=False) as client:
        assert client.get("/v2/models/cells/ready").json() == {"name": "cells", "ready": True}
        monkeypatch.setattr(model.network, "infer", lambda *_, **__: 1 / 0)
        answer = client.post("/predict", content=image)
        assert (answer.status_code, list(answer.json())) == (500, ["error"])
        assert 'responses_total{status="500"} 1' in client.get("/metrics").text


def test_bad_requests_get_a_reason(client, server, domains):
    image = (domains / "blue/one/00.png").read_bytes()
    short = {"inputs": [{"name": "images", "datatype": "UINT8", "shape": [9, 9, 3], "data": [1]}]}
    answers = [
        (400, client.post("/predict", content=image[:60])),
        (400, client.post("/predict")),
        (415, client.post("/predict", files={"file": image})),
        (400, client.post("/v2/models/m/infer", content=image)),
        (400, client.post("/v2/models/m/infer", json=short)),
        (401, client.post("/predict", content=image, headers={"Authorization": "Bearer wrong"})),
        (401, client.get("/metrics", headers={"Authorization": ""})),
    ]
    for status, answer in answers:
        assert (answer.status_code, list(answer.json())) == (status, ["error"])
    connection = http.client.HTTPConnection(server, timeout=30)
    connection.request("POST", "/predict", headers=HEADERS | {"Content-Length": str(2**30)})
    assert connection.getresponse().status == 413  # with none of the body sent
    connection.close()
    assert client.get("/health", headers={"Authorization": ""}).status_code == 200


@pytest.mark.gpu
def test_it_serves_from_a_gpu(model, domains):
    path = domains / "blue/two/00.png"
    with TestClient(create_app(fedcausal_app.load(model, "cuda")), "http://localhost") as client:
        answer = client.post("/predict", content=path.read_bytes()).json()
    expected = fedcausal_app.load(model, "cpu").predict(path)[0].confidence
    assert answer["confidence"] == pytest.approx(expected, abs=0.01)


def test_without_a_token_only_this_machine_is_served(model, domains, capsys, monkeypatch):
    status, _, errors = call_main(capsys, monkeypatch, "serve", model.folder, "--host", "0.0.0.0")
    assert (status, "needs a token" in errors) == (2, True)
    image = (domains / "blue/one/00.png").read_bytes()
    with TestClient(create_app(model), "http://localhost") as client:
        statuses = [
            client.post("/predict", content=image, headers=headers).status_code
            for headers in ({}, {"Host": "other.example"}, {"Origin": "http://other.example"})
        ]
    assert statuses == [200, 403, 403]


def test_idle_and_half_sent_connections_are_closed(model, monkeypatch):
    monkeypatch.setattr(guard, "HEAD_SECONDS", 0.3)
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.3)
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n"
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    server = uvicorn.Server(uvicorn.Config(create_app(model), http=guard.TimedConnection))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(server.run, [listener])
        try:
            answers = []
            for sent in (b"", head[:30], head + b"half", health + head[:30]):
                with socket.create_connection(listener.getsockname(), timeout=30) as client:
                    client.sendall(sent)
                    answers.append(client.makefile("rb").read()[9:12])  # until it is closed
        finally:
            server.should_exit = True
    assert answers == [b"", b"", b"408", b"200"]


def test_a_half_sent_upload_does_not_hold_off_a_stop(model):
    with socket.socket() as client, serving("serve", str(model.folder), "--port", "0") as address:
        host, port = address.split(":")
        client.connect((host, int(port)))
        client.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\nx")
        assert httpx.get(f"http://{address}/health", trust_env=False).is_success
