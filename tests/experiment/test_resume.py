import errno
import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from filelock import FileLock
from support import FOLDER_RUN, call_main, final_hash, quick_run, rounds_of, weights_of

import fedcausal_app
from fedcausal_app import InputError, RunError
from fedcausal_app.common.arrays import sha256
from fedcausal_app.report.charts import Chart
from fedcausal_app.stored import run_folder as folder


def resume(run, **changes):
    return fedcausal_app.resume(run, progress=False, **changes)


def outcome(run):
    result = {key: value for key, value in run.result.items() if key != "seconds"}
    return result, [(r["round"], r["sites"], r["validation"]) for r in rounds_of(run)]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_stop_at_every_write_ends_as_an_unbroken_run_does(fault, monkeypatch):
    settings = {"clients": 2, "rounds": 2, "local_steps": 1, "test_p": 0}
    expected, sync = outcome(quick_run(**settings)), os.fsync
    for stop in itertools.count(1):  # the first write is that of the settings
        writes = itertools.count()

        def failing(descriptor, stop=stop, writes=writes):
            if next(writes) == stop:
                os.ftruncate(descriptor, max(os.fstat(descriptor).st_size - 9, 0))  # cut short
                raise fault
            sync(descriptor)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt, RunError):
            patch.setattr(os, "fsync", failing)
            quick_run(**settings, out=f"run{stop}")
            break
        assert outcome(resume(f"run{stop}")) == expected
    assert stop > 15


def test_it_extends_a_finished_run():
    short = quick_run(rounds=2, lr_schedule="constant")
    before = short.result
    assert resume(short).result == before
    assert outcome(resume(short, rounds=4)) == outcome(quick_run(rounds=4, lr_schedule="constant"))
    fedcausal_app.load(short)
    with pytest.raises(InputError, match="has done 4 rounds already"):
        resume(short, rounds=3)


@pytest.fixture
def run(domains):
    data = shutil.copytree(domains, "data")
    return fedcausal_app.run(**FOLDER_RUN, data=data, out="run", seed=2**62 + 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lr: 0.01", "lr: 0.02", "'lr' was 0.01 when the run began, and is now 0.02"),
        ("feduni.beta: 1.0", "feduni.beta: 2", "'feduni.beta' was 1.0"),
        (f"seed: {2**62 + 1}", f"seed: {2**62}", "'seed' was"),
    ],
)
def test_an_edited_setting_is_refused_by_name(run, old, new, message):
    config = run.folder / "config.yaml"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        resume(run, rounds=3)


def test_changed_images_are_refused_by_site_but_may_move(run):
    moved, before = Path(shutil.move("data", "moved")), run.result
    original = (moved / "grey/one/00.png").read_bytes()
    shutil.copy(moved / "grey/two/00.png", moved / "grey/one/00.png")
    with pytest.raises(InputError, match="The images of grey have changed"):
        resume(run, rounds=3, data=moved)
    assert run.result == before
    (moved / "grey/one/00.png").write_bytes(original)
    assert resume(run, rounds=3, data=moved).result["rounds"] == 3


def test_lost_private_state_is_refused(run):
    shutil.rmtree(run.folder / "sites")
    with pytest.raises(InputError, match="'grey' has lost its private state of round 2"):
        resume(run, rounds=3)


@pytest.mark.parametrize("name", ["round-000002.safetensors", "state.json", "../rounds.jsonl"])
def test_a_damaged_checkpoint_is_named(run, name):
    path = run.folder / "checkpoint" / name
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(InputError, match=f"Cannot read .*{Path(name).name}"):
        resume(run, rounds=3)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("settings", "lost", "message"),
    [
        ({}, "checkpoint", "without its checkpoint"),
        ({"dp": {"epsilon": 40}}, "checkpoint", "privacy budget that it spent"),
        ({"method": "local"}, "alone", "without the run of 'client-0'"),
    ],
)
def test_a_run_that_lost_its_checkpoint_does_not_start_anew(settings, lost, message):
    run = quick_run(**settings)
    shutil.rmtree(run.folder / lost)
    before = files_of(run)
    for rounds in (1, 3):
        with pytest.raises(InputError, match=message):
            resume(run, rounds=rounds)
    assert resume(run).result == run.result
    assert files_of(run) == before


def test_a_private_run_without_its_sites_state_says_so_and_goes_on_with_it():
    run = quick_run(dp={"epsilon": 40})
    (run.folder / "result.json").unlink()
    shutil.move(run.folder / "sites", "elsewhere")
    with pytest.raises(InputError, match=r"without its sites' private state, .*sites/secret"):
        resume(run)
    shutil.move("elsewhere", run.folder / "sites")
    assert resume(run).result["privacy"]["epsilon"] == pytest.approx(40)


def test_a_result_describes_the_model_beside_it_at_every_moment_of_an_extension(run, monkeypatch):
    seen, replace = set(), Path.replace

    def look():
        if (run.folder / "result.json").exists():
            weights = sha256(weights_of(run))
            assert run.result["selected_weights_sha256"] == weights
            seen.add(weights)

    def watched(path, target):
        look()
        replace(path, target)
        look()
        return target

    def failing(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", watched)
    before = run.result
    with monkeypatch.context() as patch:
        patch.setattr("fedcausal_app.experiment.stages.score_at_targets", failing)
        with pytest.raises(KeyboardInterrupt):
            resume(run, rounds=8)
    assert run.result == before
    assert (resume(run).result["rounds"], len(seen)) == (8, 2)


def test_resume_writes_a_missing_report_and_a_damaged_result_again(monkeypatch):
    def failing(chart):
        raise KeyboardInterrupt

    monkeypatch.setattr(Chart, "render", failing)
    with pytest.raises(KeyboardInterrupt):
        quick_run(report=True, out="run")
    monkeypatch.setattr(Chart, "render", lambda chart: {"svg": b""})
    expected = outcome(resume("run"))
    assert "Accuracy at unseen sites" in Path("run/report.html").read_text()
    Path("run/result.json").write_text("")
    assert outcome(resume("run")) == expected
    assert Path("run/result.json.damaged-1").exists()


def test_a_run_that_is_going_on_cannot_be_resumed(run, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)
    with FileLock(run.folder / ".lock"), pytest.raises(InputError, match="Another run is writing"):
        resume(run, rounds=3)


def test_the_command(run, capsys, monkeypatch):
    before = final_hash(run)
    assert call_main(capsys, monkeypatch, "resume", "nowhere")[0] == 2
    status, _, errors = call_main(capsys, monkeypatch, "resume", "run", "--set", "batch-size=2")
    assert (status, "'batch-size' was 32" in errors) == (2, True)
    status, output, _ = call_main(capsys, monkeypatch, "resume", "run", "--rounds", "3")
    assert (status, "Going on after round 2" in output) == (0, True)
    assert final_hash(run) != before
