"""Downloads, from a server on loopback."""

import hashlib
import http.server
import io
import os
import tarfile
import threading
from pathlib import Path

import pytest
from support import CLASSES

from fedcausal_app import InputError
from fedcausal_app.common.events import listening
from fedcausal_app.datasets.benchmarks.cards import obtain
from fedcausal_app.datasets.listing.folders import arrange, find_images


@pytest.fixture(autouse=True)
def _online(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FEDCAUSAL_OFFLINE")


@pytest.fixture
def server(domains):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(served.body)))
            self.end_headers()
            self.wfile.write(served.body[: served.cut])

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.body, served.cut, served.requests = archive(domains, "toy"), None, 0
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def archive(folder, name):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        tar.add(folder, name)
    return file.getvalue()


def read_folder(folder):
    return arrange(folder, list(find_images(folder)))


def card(source):
    layouts = [{"reader": "folders", "at": ["toy"]}]
    return {
        "name": "Toy",
        "layouts": layouts,
        "by-hand": "it",
        "download": {"into": "toy", **source},
    }


def served_card(server):
    files = {"toy.tar.gz": hashlib.md5(server.body).hexdigest()}
    return card({"url": f"http://127.0.0.1:{server.server_port}/", "files": files})


def test_it_downloads_once_with_progress(server):
    events = []
    with listening(events.append):
        folder = obtain(served_card(server))[1]
    assert len(read_folder(folder).records) == 180
    assert (events[-1]["text"], events[-1]["done"]) == (
        "Downloading toy.tar.gz",
        events[-1]["total"],
    )
    obtain(served_card(server))
    assert server.requests == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "broke off"), ("changed", "not the published"), ("escape", "outside")],
)
def test_a_bad_download_leaves_nothing_and_a_second_try_works(server, domains, fault, message):
    good, toy = server.body, served_card(server)
    if fault == "cut":
        server.cut = 500
    elif fault == "changed":
        server.body = archive(domains / "blue", "toy")
    else:
        server.body = archive(domains / "blue", "../escaped")
        toy = served_card(server)
    with pytest.raises(InputError, match=f"download failed .*{message}"):
        obtain(toy)
    assert set(os.listdir("data")) <= {".toy.lock"}
    server.body, server.cut = good, None
    assert obtain(served_card(server))[1] == Path("data/toy").absolute()


def test_offline_it_asks_nobody(server, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_OFFLINE", "1")
    with pytest.raises(InputError, match="Toy is not in"):
        obtain(served_card(server))
    assert server.requests == 0


def test_a_hub_dataset_in_parquet_becomes_folders_of_the_same_files(domains, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub-cache")
    paths = sorted(domains.glob("*/*/*"))
    columns = {
        "image": [{"bytes": path.read_bytes()} for path in paths],
        "domain": [path.parts[-3] for path in paths],
        "label": [CLASSES.index(path.parts[-2]) for path in paths],
    }
    types = {"image": datasets.Image(), "domain": datasets.Value("string")}
    features = datasets.Features(types | {"label": datasets.ClassLabel(names=CLASSES)})
    datasets.Dataset.from_dict(columns, features).to_parquet(
        "hub/data/train-00000-of-00001.parquet"
    )

    folder = obtain(card({"hub": str(tmp_path / "hub"), "splits": ["train"]}))[1]
    found = [(one.domain, one.label, one.image.read_bytes()) for one in read_folder(folder).records]
    assert found == [(*path.parts[-3:-1], path.read_bytes()) for path in paths]
