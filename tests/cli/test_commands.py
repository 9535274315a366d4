import csv
import errno
import io
import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import typer
from support import FOLDER_RUN, call_main, command

import fedcausal_app
from fedcausal_app.cli import app
from fedcausal_app.settings import Settings


@pytest.fixture
def cli(capsys, monkeypatch):
    return partial(call_main, capsys, monkeypatch)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method fedunu", "Did you mean 'feduni'?"),
        ("--method no_such:Method", "PYTHONPATH"),
        ("--method json:JSONDecoder", "is not a method"),
        ("--set batchsize=3", "Did you mean 'batch-size'?"),
        ("--set beta=3", "Did you mean 'feduni.beta'?"),
        ("--set feduni.lamda=3", "Did you mean 'feduni.lambda'?"),
        ("--set fedunu.beta=3", "Did you mean 'feduni.beta'?"),
        ("--method fedavg --set feduni.beta=-1", "'feduni.beta': it must be greater than or equal"),
        ("--set lr", "KEY=VALUE"),
        ("--set fraction-train=1.5", "'fraction-train': it must be less than or equal to 1"),
        ("--set local-steps=1 --set local-epochs=1", "not both"),
        ("--set device=cuda:99", "not available"),
        ("--set device=gpu", "'cuda:N'"),
        ("--rounds -1", "'rounds'"),
        ("--rounds 0", "starts untrained"),
        ("--rounds many", "valid integer"),
        ("--round 3", "--rounds"),
        ("--preset papr", "Did you mean 'paper'?"),
        ("--engine rey", "'ray' or 'inline'"),
        ("--backbone alexnett", "Did you mean 'alexnet'?"),
        ("--backbone resnet18", "Did you mean 'timm:resnet18'?"),
        ("--backbone timm:resnet18.a1_in1kk", "Did you mean 'resnet18.a1_in1k'?"),
        ("--backbone torchvision:resnet188", "Did you mean 'resnet18'?"),
        ("--backbone open_clip:ViT-B-32", "Did you mean 'ViT-B-32/openai'?"),
        ("--backbone open_clip:ViT-B/32", "Did you mean 'ViT-B-32/openai'?"),
        ("--method fedcausal --rounds 0 --set fedcausal.closed-form=false", "starts untrained"),
        ("--data {domains}", "hf:local-dir:PATH"),
        ("--backbone open_clip:local-dir:absent", "no folder"),
        ("--backbone hf:./absent", "no folder"),
        ("--backbone hf:nobody/nothing", "hf:local-dir:PATH"),
        ("--method fedclip --backbone mlp", "needs a text encoder"),
        ("--method promptfl --set frozen=false", "needs a frozen backbone"),
        ("--set predict-views=8", "use fedcausal"),
        ("--set frozen=true --set augment=standard", "sees each image once"),
        ("--config absent.yaml", "absent.yaml"),
        ("--config ~typo/a.yaml", "~typo/a.yaml"),
        ("--seed 18446744073709551616", "'seed'"),
        ("--target=", "'--target': it is empty"),
        ("--data=", "'--data': it is empty"),
        ("--data " + "x" * 300, "too long"),
        ("--data {domains}/..", "one level too high"),
        ("--data absent", "no folder"),
        ("--data cmnst", "Did you mean the card 'cmnist'?"),
        ("--target blue", "no domains to hold out"),
        ("--set dirichlet=0.5", "Leave 'dirichlet' unset"),
        (
            "--data {domains} --set classes-per-client=2 --backbone mlp --engine inline",
            "cannot hold",
        ),
        ("--data {domains} --set clients-per-domain=1,2", "2 numbers"),
        ("--data {domains} --set test-share=0.9", "nothing to train on"),
        ("--data pacs", "PACS is not in"),
        ("--data no_such:dataset", "PYTHONPATH"),
        ("--clients 5000", "too few images"),
        ("--data {domains} --target bleu", "Did you mean 'blue'?"),
        ("--data {domains} --target blue,grey --target yellow", "none can train"),
        ("--data {domains} --clients 2", "3 or more"),
        ("--data {domains} --clients 300", "lower 'clients'"),
        ("--data {domains}/blue/one", "<domain>/<class>/<image>"),
        ("--data {trained}/result.json", "names images"),
        ("--out {trained}", "already holds a run"),
        ("--out {trained}/result.json/run", "not a folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, domains, trained, arguments, message):
    arguments = arguments.format(domains=domains, trained=trained.folder).split()
    status, output, errors = cli("run", *arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not list(Path().iterdir())


def test_every_flag_of_run_is_a_setting():
    options = typer.main.get_command(app).commands["run"].params
    flags = {option.name.replace("_", "-") for option in options}
    assert flags - set(Settings.describe()) == {"config", "pairs", "dry-run", "trust-code"}


def test_a_run_shows_progress_and_results(cli, monkeypatch):
    monkeypatch.setattr("fedcausal_app.experiment.progress._SECONDS_TO_FIRST_LINE", -1)
    status, output, _ = cli("run", "--engine", "inline", "--rounds", 2, "--clients", 3)
    (result,) = (json.loads(path.read_text()) for path in Path("runs").glob("*/result.json"))
    assert status == 0
    assert re.search(r"Round 1/2: .* left", output)
    assert output.splitlines()[-1].startswith("Next: fedcausal predict ")
    (row,) = (line for line in output.splitlines() if "p=0.9" in line)
    assert row.split()[2] == f"{result['tests']['p=0.9']['accuracy']:.1%}"


def test_predict_in_a_new_process_agrees_with_the_runs_test(trained, domains):
    assert command("predict", trained.folder, domains / "blue", "--out", "out.csv").returncode == 0
    rows = list(csv.DictReader(io.StringIO(Path("out.csv").read_text())))
    correct = [row["label"] == Path(row["path"]).parent.name for row in rows]
    assert sum(correct) / 60 == trained.result["tests"]["blue"]["accuracy"]
    assert all(1 / 3 <= float(row["confidence"]) <= 1 for row in rows)


def test_predict_overwrites_only_when_told_to(cli, trained, domains):
    Path("out.csv").write_text("mine")
    arguments = ["predict", trained.folder, domains / "blue", "--out", "out.csv"]
    assert (cli(*arguments)[0], Path("out.csv").read_text()) == (2, "mine")
    assert cli(*arguments, "--overwrite")[0] == 0
    assert Path("out.csv").read_text().startswith("path,label,confidence")


def test_names_stay_text_and_an_unreadable_file_gets_a_row(cli, domains):
    odd = Path(shutil.copytree(domains, "odd"))
    for folder in odd.glob("*/two"):
        folder.rename(folder.with_name("=1+[bold]"))
    run = fedcausal_app.run(**FOLDER_RUN | {"rounds": 8}, data=odd)
    shutil.copy(domains / "grey/two/00.png", '@a,"b".png')
    Path("empty.png").touch()
    status, output, errors = cli("predict", run.folder, "empty.png", '@a,"b".png')
    _, broken, named = csv.reader(io.StringIO(output))
    assert (status, named[:2]) == (0, ['./@a,"b".png', "'=1+[bold]"])
    assert broken == ["empty.png", "", "", "not in a known image format", ""]
    assert "1 unreadable" in errors


def test_evaluate(cli, trained, domains):
    expected = trained.result["tests"]["blue"]
    metrics = json.loads(cli("evaluate", trained.folder, domains / "blue", "--json")[1])
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert f"{expected['accuracy']:.1%}" in cli("evaluate", trained.folder, domains / "blue")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict . {domains}", "no model"),
        ("predict {trained} absent.png", "no file or folder absent.png"),
        ("predict {trained} .", "has no images"),
        ("predict {trained} {trained}/config.yaml --out out.csv", "No file could be read"),
        ("evaluate {trained} absent", "no folder"),
        ("evaluate {trained} {domains}", "one, two, zero"),
        ("list method", "Did you mean 'methods'?"),
    ],
)
def test_bad_input_to_other_commands(cli, domains, trained, arguments, message):
    status, _, errors = cli(*arguments.format(domains=domains, trained=trained.folder).split())
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert not list(Path().iterdir())


def test_list(cli):
    assert {"feduni", "cfmnist", "alexnet", "paper"} <= set(cli("list")[1].split())
    assert {"fraction-train", "feduni.lambda"} <= set(cli("list", "settings")[1].split())


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["run", "--rounds", "-1"]])
def test_help_and_settings_errors_import_neither_torch_nor_ray(arguments):
    process = [sys.executable, "-X", "importtime", "-m", "fedcausal_app", *arguments]
    log = subprocess.run(process, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "fedcausal_app.cli" in imported
    assert not imported & {"torch", "ray", "flwr"}


def test_help_shows_brackets_as_they_are():
    process = [sys.executable, "-m", "fedcausal_app", "predict", "--help"]
    shown = subprocess.run(process, capture_output=True, text=True).stdout
    assert " [required]" in shown
    assert "\\" not in shown


def test_predict_ranks_labels_and_flags_what_no_source_has(cli, trained, domains):
    Path("bad.png").write_text("not an image")
    arguments = "predict", trained.folder, domains / "grey" / "one", "bad.png", "--top-k", 9
    *rows, bad = csv.DictReader(io.StringIO(cli(*arguments)[1]))
    for row in rows:
        shares = [float(row[f"confidence{rank}"]) for rank in ("", "_2", "_3")]
        assert (shares, sum(shares)) == (sorted(shares, reverse=True), pytest.approx(1, abs=1e-5))
        assert {row[f"label{rank}"] for rank in ("", "_2", "_3")} == {"one", "two", "zero"}
    assert "false" in {row["unfamiliar"] for row in rows}
    assert (bad["label_3"], bad["unfamiliar"], bool(bad["error"])) == ("", "", True)


@pytest.mark.parametrize("words", [["rnu"], ["deploy", "int"], ["run", "--mthod", "x"]])
def test_a_typo_gets_one_suggestion(cli, words):
    assert cli(*words)[2].count("Did you mean") == 1


def test_a_full_disk_names_the_file_and_the_cause(cli, trained, domains, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    for words in (["run", "--engine", "inline"], ["compare", "--methods", "fedavg"]):
        errors = cli(*words, "--out", "out")[2]
        assert re.search(
            r"Cannot use \S+/out/\w+\.\w+: No space left on device\. Free some", errors
        )


def test_a_quorum_above_the_number_of_sites_is_refused(cli):
    status, _, errors = cli("run", "--clients", 3, "--engine", "inline", "--set", "quorum=1000")
    assert (status, "'quorum' is 1000, but the run has 3 sources" in errors) == (2, True)
    assert not list(Path().iterdir())
