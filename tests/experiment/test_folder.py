import json
from pathlib import Path

import pytest
import yaml
from support import final_hash, quick_run, rounds_of

import fedcausal_app
from fedcausal_app import InputError, RunError
from fedcausal_app.common.arrays import select, sha256
from fedcausal_app.methods.registry import describe_options
from fedcausal_app.settings import Settings
from fedcausal_app.stored.arrays import read_arrays


def test_the_kept_model_is_the_best_round_on_source_validation():
    settings = {"method": "user_methods:Relapse", "lr_schedule": "constant"}
    run = quick_run(**settings, rounds=12)
    records = rounds_of(run)
    assert [record["round"] for record in records] == list(range(1, 13))
    best = max(records, key=lambda r: (r["validation"]["accuracy"], -r["validation"]["loss"]))
    assert best["round"] < 12
    assert run.result["selected_round"] == best["round"]
    assert run.result["validation"] == best["validation"]

    stopped_there = quick_run(**settings, rounds=best["round"])
    assert sha256(read_arrays(run.folder / "model/model.safetensors")) == final_hash(stopped_there)
    assert run.result["tests"] == stopped_there.result["tests"]
    assert len(list(run.folder.glob("checkpoint/round-*"))) == 2


def test_config_holds_every_setting_and_repeats_the_run(trained):
    config = yaml.safe_load((trained.folder / "config.yaml").read_text())
    own = [key for key in describe_options() if key.startswith("feduni.")]
    assert set(config) == {"format", *Settings.describe(), *own} - {"out", "descriptions", "labels"}
    assert (config["device"], config["precision"], config["clients"]) == ("cpu", "fp32", 2)
    again = fedcausal_app.run(config=trained.folder / "config.yaml", progress=False)
    assert final_hash(again) == final_hash(trained)


def test_the_result_and_the_round_log(trained):
    result = trained.result
    assert (result["format"], result["method"]) == (1, "feduni")
    assert set(result["tests"]["blue"]) >= {"accuracy", "balanced_accuracy", "macro_f1", "auc"}
    assert {site["device"] for site in result["sites"].values()} == {"cpu"}
    model_bytes = sum(
        a.nbytes for a in read_arrays(trained.folder / "model/model.safetensors").values()
    )
    for record in rounds_of(trained):
        assert list(record["sites"]) == ["grey", "yellow"]
        assert record["bytes"] == pytest.approx(
            {"down": 2 * model_bytes, "up": 2 * model_bytes}, 0.02
        )


def test_a_failed_run_keeps_its_checkpoint_and_the_sites_error():
    with pytest.raises(RunError, match="'client-1': OSError: the scanner caught fire"):
        quick_run(method="user_methods:Crash", quorum=1, rounds=2, out="out")
    assert "user_methods.py" in Path("out/error.txt").read_text()
    assert not Path("out/result.json").exists()
    assert json.loads(Path("out/checkpoint/state.json").read_text())["round"] == 1
    weights = select(read_arrays(Path("out/checkpoint/round-000001.safetensors")), "weights")
    assert sha256(weights) == final_hash(quick_run(method="fedavg", rounds=1))


def test_a_folder_with_other_files_is_used_but_a_run_is_never_overwritten():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    first = final_hash(quick_run(out="out"))
    with pytest.raises(InputError, match="already holds a run"):
        quick_run(out="out", seed=1)
    assert (final_hash("out"), Path("out/notes.txt").read_text()) == (first, "mine")


def test_divergence_names_the_fix():
    with pytest.raises(RunError, match=r"diverged.*Lower 'lr'"):
        quick_run(optimizer="sgd", lr=1e30)
