import codecs
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import ROOT

from fedcausal_app import InputError
from fedcausal_app.methods import registry
from fedcausal_app.methods.options import OPTIONS
from fedcausal_app.models import DINOV2_SMALL, RESNET, SIGLIP
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Options, Settings
from fedcausal_app.settings.files import shipped

DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
CLEAN = "lr: 0.0001\ntarget: [no, 007, café]\nfeduni:\n  beta: 2\n"


def test_each_layer_overrides_the_one_before():
    Path("mine.yaml").write_text("rounds: 7\nlr: 0.5\n")
    assert resolve({"data": "cmnist"}).image_size == 28
    settings = resolve({"data": "cmnist", "preset": "cpu", "config": "mine.yaml", "lr": 0.25})
    assert (settings.backbone, settings.image_size) == ("mlp", 14)
    assert (settings.rounds, settings.lr) == (7, 0.25)


def test_the_paper_preset_has_the_papers_settings():
    settings = resolve({"data": "cmnist", "preset": "paper"})
    assert (settings.clients, settings.local_steps, settings.batch_size) == (10, 5, 64)
    assert settings.lr == 1.41e-4
    options = registry.create(settings).options
    assert (options.alpha, options.beta, options.lambda_) == (0.1, 1, 0.01)


def test_preset_rules_follow_the_users_backbone():
    assert resolve({"data": "images", "preset": "cpu", "method": "feduni"}).image_size == 96
    assert resolve({"data": "images", "preset": "cpu", "backbone": "cnn"}).image_size is None


@pytest.mark.parametrize("data", [*shipped("card"), "images"])
def test_the_joined_preset_holds_on_any_data(data):
    method = registry.create(resolve({"data": data, "preset": "joined"}))
    assert (method.name, method.settings.frozen, method.options.causal) == ("fedcausal", True, True)


@pytest.mark.parametrize("preset", ["cpu", "paper"])
@pytest.mark.parametrize("data", [*shipped("card"), "images"])
def test_presets_give_every_method_the_same_budget(preset, data):
    def budget(method):
        settings = resolve({"method": method, "data": data, "preset": preset})
        registry.create(settings)
        return settings.model_dump(exclude={"method", "lr", "out"})

    assert budget("fedavg") == budget("feduni")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("feduni", "mlp", False)),
        ({"method": "fedcausal"}, ("fedcausal", "mlp", False)),
        ({"method": "caufed-clip"}, ("caufed-clip", SIGLIP, True)),
        ({"method": "caufed-clip", "backbone": "wrn-40-2"}, ("caufed-clip", "wrn-40-2", False)),
        ({"data": "images"}, ("fedcausal", DINOV2_SMALL, True)),
        ({"data": "images", "preset": "paper"}, ("fedcausal", DINOV2_SMALL, True)),
        ({"data": "images", "frozen": False}, ("fedcausal", RESNET, False)),
        ({"data": "images", "backbone": RESNET}, ("fedcausal", RESNET, True)),
        ({"data": "x", "backbone": RESNET, "pretrained": False}, ("fedcausal", RESNET, False)),
        ({"data": "images", "method": "fed3r"}, ("fed3r", SIGLIP, True)),
        ({"data": "images", "method": "fedavg"}, ("fedavg", RESNET, False)),
        ({"data": "images", "method": "fedavg", "frozen": "true"}, ("fedavg", SIGLIP, True)),
    ],
)
def test_the_method_and_its_backbone_by_default(flags, expected):
    settings = resolve(flags)
    assert (settings.method, settings.backbone, settings.frozen) == expected


def test_the_paper_preset_has_caufed_clips_settings_on_a_frozen_encoder():
    settings = resolve({"data": "images", "method": "caufed-clip", "preset": "paper"})
    assert (settings.rounds, settings.local_epochs, settings.batch_size) == (50, 5, 32)
    assert (settings.lr, settings.adam_beta2, settings.weight_decay) == (5e-5, 0.98, 0.02)


def test_epochs_displace_a_presets_steps():
    settings = resolve({"preset": "paper", "local-epochs": 2})
    assert (settings.local_steps, settings.local_epochs) == (None, 2)


@pytest.mark.parametrize(
    "raw",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("  ", "\t").replace(": ", ":\xa0").encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("0.0001", "1e-4").replace("lr", "LR").encode(),
        "lr: '1e-4'\ntarget: no, 007 ,café\nfeduni.beta: 2\nseed:\n".encode(),
    ],
)
def test_files_as_people_save_them(raw):
    Path("mine.yaml").write_bytes(raw)
    settings = resolve({"config": "mine.yaml"})
    assert (settings.lr, settings.target) == (1e-4, ("no", "007", "café"))
    assert registry.create(settings).options.beta == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlr: 2\n", "line 2: 'lr' is set twice"),
        ("batch-size: 1\nbatch_size: 2\n", "'batch-size' is set twice"),
        ("lr: [1\n", "line 2"),
        ("", "holds no settings"),
        ("- lr\n", "holds no settings"),
        ("format: 3\n", "upgrade fedcausal"),
        ("lr: !!python/name:os.system\n", "line 1"),
        ("a: &a\n  b: *a\n", "nested too deeply"),
    ],
)
def test_bad_files(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        resolve({"config": "mine.yaml"})


@pytest.mark.parametrize(
    "flags", [{"rounds": True}, {"rounds": 1.5}, {"lr": "nan"}, {"lr": "inf"}, {"seed": -1}]
)
def test_values_that_only_look_like_numbers(flags):
    with pytest.raises(InputError, match=f"for '{next(iter(flags))}'"):
        resolve(flags)


def test_the_run_config_declares_every_key_as_unset():
    flat = {key: value for key, value in DECLARED.items() if not isinstance(value, dict)}
    flat |= {
        f"{m}.{key}": v for m in DECLARED.keys() - flat.keys() for key, v in DECLARED[m].items()
    }
    assert set(flat) == {
        "config",
        "set",
        "resume",
        *Settings.describe(),
        *registry.describe_options(),
    }, "Run: python docs/generate.py"
    assert resolve(flat | {"out": "run"}) == resolve({"out": "run"})


def test_pairs_in_one_run_config_string():
    settings = resolve({"set": "lr=1,target=a,Real World rounds=3"})
    assert (settings.lr, settings.target, settings.rounds) == (1.0, ("a", "Real World"), 3)


@pytest.mark.parametrize("name", registry.METHODS | registry.RULES)
def test_the_options_that_are_read_without_torch_are_the_methods_own(name):
    real = registry.load(name) if name in registry.METHODS else registry.load_rule(name)
    assert real.name == name
    assert OPTIONS.get(name, Options) is real.options_type, "Check its `prefix` in options.py"


def test_typos_are_told_before_torch_is_imported():
    program = """
import sys
from fedcausal_app import InputError
from fedcausal_app.planning.resolve import given_settings, resolve

given_settings({"data": "cmnist", "method": "feduni"})
for pair in sys.argv[1:]:
    try:
        resolve({"set": pair})
    except InputError:
        continue
    sys.exit(f"{pair} was accepted")
sys.exit("torch" in sys.modules and "torch was imported")
"""
    typos = ["method=fedunu", "method=no_such:Method", "method=local,base-method=fedunu", "lr=fast"]
    typos += ["batchsize=3", "feduni.lamda=3", "fedunu.beta=3", "feduni.beta=-1", "dp.epsilom=1"]
    typos += ["preset=papr", "profile=gpo", "method=fedavg+medain"]
    done = subprocess.run([sys.executable, "-c", program, *typos], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_method_in_a_runs_folder_is_imported_only_if_trusted(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("received").mkdir()
    Path("received/rounds.jsonl").touch()
    Path("received/config.yaml").write_text("method: received.own:FedAvg")
    Path("received/own.py").write_text("from fedcausal_app.methods.fedavg import FedAvg")
    with pytest.raises(InputError, match="--trust-code"):
        resolve({"config": "received/config.yaml"})
    assert "received.own" not in sys.modules
    resolve({"config": "received/config.yaml"}, trust_code=True)
    assert sys.modules.pop("received.own")


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("compatibility", "that release"),
        ("dp.classes", "'classes'"),
        ("if-tuned.rounds", "tune=lora"),
        ("fedcausal.leave-out", "Leave it out"),
    ],
)
def test_a_removed_setting_is_refused_with_what_replaces_it(key, advice):
    with pytest.raises(InputError, match=f"{key!r} has been removed.*{advice}"):
        resolve({"set": f"{key}=1"})


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ({"method": "user_methods:tally"}, "name after the colon"),
        ({"method": "no_such:Method"}, "PYTHONPATH"),
        ({"method": "mine.py"}, "module:Class"),
        ({"method": "user_methods:Tally", "pull-weight": 1}, r"NAME\.pull-weight"),
    ],
)
def test_a_slip_with_a_users_method_names_its_fix(flags, fix):
    with pytest.raises(InputError, match=fix):
        resolve(flags)
