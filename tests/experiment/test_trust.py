"""A model or run from elsewhere: its description is checked, and its code is not run unasked."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, call_main

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.report.charts import Chart

HELPER = """\
from pathlib import Path
from fedcausal_app.methods.feduni import FedUni as M
Path({marker!r}).touch()
"""


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    monkeypatch.setattr(sys, "path", [one for one in sys.path if one])
    monkeypatch.setattr(Chart, "render", lambda chart: {"svg": b""})
    yield
    for name in ("given", "given.helper", "given.model", "given.model.helper", "helper"):
        sys.modules.pop(name, None)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def given(trained, method, place):
    """A copy of a run that names `method`. Returns the file that its code would make."""
    shutil.copytree(trained, "given")
    Path(place).write_text(HELPER.format(marker=str(marker := Path("ran").absolute())))
    edit("given/model/model.json", method=method)
    for name in ("config.yaml", "checkpoint/run.json"):
        path = Path("given", name)
        text = path.read_text().replace("method: feduni", f"method: {method}")
        path.write_text(text.replace('"method": "feduni"', f'"method": "{method}"'))
    return marker


@pytest.mark.parametrize(
    "command",
    [
        "predict given {images}",
        "predict given/model/model.json {images}",
        "evaluate given {images}",
        "report given --pictures",
        "report given/model --images {images}",
        "resume given --rounds 9",
        "run --config given/config.yaml --rounds 1",
        "export given --out model.onnx",
    ],
)
def test_code_in_the_folder_runs_only_when_trusted(trained, domains, capsys, monkeypatch, command):
    marker = given(trained, "given.helper:M", "given/helper.py")
    words = command.format(images=domains / "blue").split()
    status, _, errors = call_main(capsys, monkeypatch, *words)
    assert (status, "--trust-code" in errors, marker.exists()) == (2, True, False)
    if words[0] == "export":  # which is slow, and has its own tests
        monkeypatch.setattr("fedcausal_app.inference.export.FILTERS", {})
    status, _, errors = call_main(capsys, monkeypatch, *words, "--trust-code")
    assert (status, marker.exists()) == (2 if words[0] == "export" else 0, True), errors


@pytest.mark.parametrize(
    ("method", "place", "working_folder"),
    [
        ("given.model.helper:M", "given/model/helper.py", "."),
        ("given.absent:M", "given/__init__.py", "."),
        ("helper:M", "given/helper.py", "given"),
        ("helper:M", "given/model/helper.py", "."),
    ],
)
def test_no_other_way_leads_to_that_code(trained, monkeypatch, method, place, working_folder):
    marker, model = given(trained, method, place), Path("given/model").absolute()
    Path("link").symlink_to(model)
    for path in (model, Path("link").absolute()):
        with monkeypatch.context() as patch:
            patch.chdir(working_folder)
            with pytest.raises(InputError, match="--trust-code"):
                fedcausal_app.load(path)
    assert not marker.exists()


def test_a_runs_dataset_is_code_too(trained):
    marker = given(trained, "feduni", "given/helper.py")
    config = Path("given/config.yaml")
    config.write_text(config.read_text().replace(trained.result["data"], "given.helper:data"))
    with pytest.raises(InputError, match=r"dataset .* --trust-code"):
        fedcausal_app.write_report("given", pictures=True)
    assert not marker.exists()


def test_a_users_own_method_works_and_its_file_is_named(trained, domains, capsys, monkeypatch):
    given(trained, "helper:M", "helper.py")
    status, _, errors = call_main(capsys, monkeypatch, "predict", "given", domains / "blue")
    assert (status, f"from {Path('helper.py').absolute()}" in errors) == (0, True)
    edit("given/model/model.json", method="unittest.__main__:main")
    with pytest.raises(InputError, match="names a program"):
        fedcausal_app.load("given")


@pytest.mark.parametrize("is_of_0_1", [False, True])
@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("classes", lambda classes: classes[::-1]),
        ("classes", lambda classes: [classes[0]] * len(classes)),
        ("preprocessing", lambda old: old | {"std": [0, 0, 0]}),
        ("preprocessing", lambda old: old | {"mean": [float("nan")] * 3}),
        ("preprocessing", lambda old: old | {"crop": 0}),
        ("preprocessing", lambda old: old | {"size": 10**6}),
        ("temperature", lambda old: -1),
        ("adapt", lambda old: "false"),
    ],
)
def test_a_description_that_makes_no_sense_is_refused(trained, is_of_0_1, key, change):
    source = ROOT / "tests/compatibility/format-1-of-0.1" if is_of_0_1 else trained.folder
    path = Path(shutil.copytree(source / "model", "model"), "model.json")
    edit(path, **{key: change(json.loads(path.read_text())[key])})
    with pytest.raises(InputError, match=r"Cannot read .*model\.json"):
        fedcausal_app.load("model")


def test_a_plausible_change_is_found_by_the_checksum(trained):
    path = Path(shutil.copytree(trained.folder / "model", "model"), "model.json")
    edit(path, preprocessing=json.loads(path.read_text())["preprocessing"] | {"mean": [0.5] * 3})
    with pytest.raises(InputError, match="changed since the run wrote it"):
        fedcausal_app.load("model")
