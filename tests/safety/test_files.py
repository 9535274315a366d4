"""No command loses a user's file, and no other user can read what a command writes."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from support import BIN, FOLDER_RUN, QUICK, call_main, contents, example

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.deployment.site.record import BrokenRecordError, SiteRecord
from fedcausal_app.protocol import failures


@pytest.mark.parametrize("name", ["error.txt", "requested.yaml"])
def test_a_run_leaves_a_users_file_in_its_folder_alone(domains, name):
    Path("out").mkdir()
    Path("out", name).write_text("format: 1\nmine: true\n")
    with pytest.raises(InputError, match=f"holds a {name} that the run would replace"):
        fedcausal_app.run(**FOLDER_RUN, data=domains, out="out")
    assert contents("out") == {name: b"format: 1\nmine: true\n"}


@pytest.mark.parametrize(
    "arguments",
    [
        "predict run table.csv --out table.csv",
        "predict run table.csv --out link.csv",
        "predict run table.csv --out images/blue/one/00.png",
        "predict run images --out images/blue/one/00.png",
        "predict run images --out run/result.json",
        "export run --out run/model/model.safetensors",
        "inspect table.csv --html table.csv",
        "inspect images --html images/grey/two/03.png",
    ],
)
def test_overwrite_never_replaces_an_input(trained, domains, capsys, monkeypatch, arguments):
    shutil.copytree(trained, "run")
    shutil.copytree(domains, "images")
    Path("table.csv").write_text("path,label\nimages/blue/one/00.png,one\n")
    Path("link.csv").symlink_to("table.csv")
    before = contents(".")
    status, _, errors = call_main(capsys, monkeypatch, *arguments.split(), "--overwrite")
    assert (status, "is an input of this command" in errors) == (2, True)
    assert contents(".") == before


def test_trimming_the_cache_leaves_a_users_own_files(cold_cache, domains, succeed):
    fedcausal_app.inspect(domains)
    for name in ("scan.npy", "labels.json"):
        (cold_cache / "images" / name).write_text("mine")
    succeed("cache", "--trim", "0")
    left = {path.name for path in cold_cache.glob("images/*") if path.suffix != ".lock"}
    assert left == {"scan.npy", "labels.json"}


def open_to_others(folder):
    """The files that another user could read, if the working folder itself were open."""
    for path in folder.iterdir():
        if stat.S_IMODE(path.stat().st_mode) & 0o077:
            yield from open_to_others(path) if path.is_dir() else [path] * (path.name != ".lock")


def test_only_the_owner_can_read_caches_runs_and_models(cold_cache, domains, succeed):
    before = os.umask(0o022)
    try:
        Path("existing").mkdir()
        (cold_cache / "images").mkdir(parents=True)  # as an earlier release made it
        fedcausal_app.run(**FOLDER_RUN | {"report": True}, data=domains, out="existing")
        fedcausal_app.compare(**FOLDER_RUN, data=domains, out="comparison")
        fedcausal_app.calibrate("existing", domains / "blue", out="calibrated")
        fedcausal_app.inspect(domains, html="data.html")
        succeed("predict", "calibrated", domains / "blue", "--out", "labels.csv")
    finally:
        os.umask(before)
    assert list(open_to_others(Path())) == []


def test_a_run_ends_well_when_nobody_reads_its_output(domains):
    pairs = [f"--set={key}={value}" for key, value in FOLDER_RUN.items() if key != "progress"]
    command = [BIN / "fedcausal", "run", "--data", domains, "--out", "out", *pairs]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert Path("out/result.json").exists()


def test_local_runs_on_a_pretrained_backbone(clip, domains):
    settings = QUICK | {"local_steps": None, "backbone": f"open_clip:local-dir:{clip}"}
    result = fedcausal_app.run(**settings, method="local", data=domains, target="blue").result
    assert sorted(result["alone"]) == ["grey", "yellow"]


@pytest.mark.parametrize("flag", ["--grid=smooth.amount=0.05,0.2", "--set=smooth.amount=0.2"])
def test_a_users_method_has_its_own_keys_in_a_comparison(domains, succeed, flag):
    Path("smooth.py").write_text(example("extending.md"))
    quick = [f"--set={key}={FOLDER_RUN[key]}" for key in ("engine", "backbone", "rounds", "report")]
    succeed(
        "compare", "--methods=fedavg,smooth:Smooth", flag, "--data", domains, "--out=out", *quick
    )
    amounts = sorted(
        line
        for path in Path("out").glob("runs/*/config.yaml")
        for line in path.read_text().splitlines()
        if "smooth.amount" in line
    )
    expected = ["smooth.amount: 0.05"] if "grid" in flag else []
    assert amounts == [*expected, "smooth.amount: 0.2"]


@pytest.mark.parametrize("content", ["", "{}", '{"format": 1}'])
def test_a_site_goes_on_after_its_records_end_is_damaged(content):
    record = SiteRecord(Path("state"))
    record.append("start")
    Path("state/record-end.json").write_text(content)
    with pytest.raises(BrokenRecordError, match="restart-record"):
        list(record.read())
    record.append("start")
    assert [entry["event"] for entry in record.read()] == ["start", "end lost", "start"]


def test_a_broken_record_is_kept_and_another_begins(succeed):
    Path("site.yaml").write_text("name: north\ndata: images\n")
    record = SiteRecord(Path("state"))
    for _ in range(3):
        record.append("revoked")
    assert "is whole" in succeed("site", "restart-record", ".")
    record.path.write_text(broken := record.path.read_text().replace('"number": 2', '"number": 7'))
    succeed("site", "restart-record", ".")
    (entry,) = json.loads(succeed("site", "log", ".", "--json"))
    assert Path("state", entry["kept_as"]).read_text() == broken


@pytest.mark.parametrize(
    ("text", "is_memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_a_gpus_fault_is_the_machines_and_no_absent_site(text, is_memory):
    for error in (
        failures.pack_error(RuntimeError(text)),
        failures.redacted_error(RuntimeError(text)),
    ):
        assert error.code == failures.MACHINE_FAILED
        assert ("micro-batch" in error.reason) == is_memory
