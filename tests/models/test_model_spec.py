"""`model.json` is all that loading needs, and older ones are migrated as they are read."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from support import ROOT

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.inference.model_files import read_description, write_description
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.models.views import Mix


def stored(release, run, **changes):
    """The `model.json` of a run that this release stored."""
    with tarfile.open(ROOT / f"tests/compatibility/stored-{release}.tar.xz") as archive:
        (name,) = (n for n in archive.getnames() if n.endswith(f"runs/{run}/model/model.json"))
        content = json.load(archive.extractfile(name))
    Path("old.json").write_text(json.dumps(content | changes))
    return Path("old.json")


def test_loading_builds_no_training_method(trained, domains, monkeypatch):
    monkeypatch.setattr(FedAvg, "__init__", None)
    model = fedcausal_app.load(trained)
    assert (model.spec.head.kind, model.network.task.kind) == ("compressed", "single-label")
    assert len(model.predict(domains / "blue")) == 60


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_an_older_model_states_facts_and_survives_being_written_again(release):
    spec = read_description(stored(release, "adapted"))
    facts = spec.image_tower_only, spec.encoder.image_tower_only, spec.preprocessing.fit == "own"
    assert {*facts, spec.reader.per_image_window, spec.reader.eight_bit_colour} == {
        release == "0.1"
    }
    write_description(Path(), spec)
    assert read_description(Path("model.json")) == spec
    assert "compatibility" not in Path("model.json").read_text()


def test_an_older_model_keeps_its_tuning_and_views():
    spec = read_description(stored("0.2", "views"))
    assert (spec.trains, spec.lora_rank, spec.views.predicted) == ("lora", 2, [0, -1, -2])
    assert spec.views.mix == Mix((("zoom", 1.0), ("gamma", 1.0)))


def test_an_older_checksum_is_verified_before_the_migration():
    with pytest.raises(InputError, match="changed since the run wrote it"):
        read_description(stored("0.2", "secure", temperature=2.0))


def test_a_built_in_method_that_was_named_by_its_module_needs_that_module_no_more():
    old = stored("0.2", "secure", method="fedcausal_app.methods.zero_shot:ZeroShot")
    assert read_description(old).head.kind == "cosine"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"check": None}, "changed since"),
        ({"head": {"kind": "os.abort", "arguments": {}}}, "its head is none of linear"),
        ({"options": {"method": "os:abort"}}, "options.method"),
        ({"trains": "lora"}, "needs an encoder"),
        ({"views": {"predict": 10**6}}, "at most 64 views"),
    ],
)
def test_a_spec_that_cannot_be_loaded_is_refused_with_its_fault(trained, changes, message):
    path = Path(shutil.copy(trained.folder / "model/model.json", "model.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        read_description(path)
