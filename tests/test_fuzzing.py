"""Damaged manifests, settings, checkpoints and messages end in a result or in a clear error."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from messages import (
    ANALYSE,
    ROLL_CALL,
    TEST,
    TRAIN,
    VALIDATE,
)
from support import QUICK, TappedGrid, run_on_grid

import fedcausal_app
from fedcausal_app import InputError, RunError
from fedcausal_app.datasets.listing.label_files import read_label_file
from fedcausal_app.deployment.site.profile import read_profile
from fedcausal_app.methods import registry
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings

TINY = QUICK | {"clients": 3, "rounds": 1, "local_steps": 1, "image_size": 4, "test_p": 0}
PIECES = [b"", b"\0", b"\n", b'"', b",", b";", b":", b"[", b"{", b"- ", b"\xff", b"\xef\xbb\xbf"]
PIECES += [b"9" * 30, b"-1", b"nan", b"&a ", b"*a", b"!!int ", b"!!binary ", b"? ", b"<<: ", b"\t"]
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(PIECES)), max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


def edited(raw, changes):
    for place, length, piece in changes:
        start = int(place * len(raw))
        raw = raw[:start] + piece + raw[start + length :]
    return raw


def replaced(content, data):
    """JSON with one value, at any depth, drawn anew."""
    if not isinstance(content, dict | list) or not content or data.draw(st.integers(0, 5)) == 5:
        return data.draw(values)
    key = data.draw(
        st.sampled_from(list(content if isinstance(content, dict) else range(len(content))))
    )
    content[key] = replaced(content[key], data)
    return content


@settings(max_examples=300)
@given(edits)
def test_manifests(domains, changes):
    rows = [f"{domains}/grey/one/0{n}.png,{n % 2},a,train,p{n}" for n in range(4)]
    Path("m.csv").write_bytes(
        edited("\n".join(["image,label,site,split,group", *rows]).encode(), changes)
    )
    with suppress(InputError):
        assert read_label_file(Path("m.csv"), Settings.from_flat({})).records


@settings(max_examples=300)
@given(edits)
def test_settings_and_profiles(changes):
    run = b"rounds: 3\ntarget: [a, b]\nfeduni:\n  beta: 0.5\ndp: {epsilon: 1}\ntest-p: 0,1\n"
    site = b"format: 1\nname: a\ndata: x\nencoders: [m]\nrequire: dp\nthreads: 2\n"
    Path("run.yaml").write_bytes(edited(run, changes))
    Path("site.yaml").write_bytes(edited(site, changes))
    with suppress(InputError):
        assert resolve({"config": "run.yaml"}).rounds >= 0
    with suppress(InputError):
        assert read_profile("site.yaml").data.is_absolute()


@settings(max_examples=400)
@given(st.sampled_from([*Settings.describe(), *registry.describe_options()]), values)
def test_values_of_settings(key, value):
    with suppress(InputError):
        assert Path(resolve({key: value}).out).is_absolute()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return fedcausal_app.run(**TINY, out=tmp_path_factory.mktemp("stored") / "run").folder


@settings(max_examples=40)
@given(st.data())
def test_checkpoints_and_models(stored, data):
    run = Path(shutil.copytree(stored, tempfile.mkdtemp(dir="."), dirs_exist_ok=True))
    kinds = ("checkpoint/*", "model/*.[js]*", "rounds.jsonl", "result.json", "sites/*/client-0/*")
    path = data.draw(st.sampled_from(sorted(path for kind in kinds for path in run.glob(kind))))
    if ".json" in path.name:
        path.write_text(json.dumps(replaced(json.loads(path.read_text()), data)) + "\n")
    else:
        raw = path.read_bytes()
        path.write_bytes(edited(raw[:900], data.draw(edits)) + raw[900:])
    with suppress(InputError):
        if path.parent.name == "model":
            assert fedcausal_app.load(run).classes
        else:
            assert fedcausal_app.resume(run, rounds=2, progress=False).result["rounds"] == 2


@settings(max_examples=40)
@given(st.data())
def test_messages(data):
    kind = data.draw(st.sampled_from([ROLL_CALL, TRAIN, VALIDATE, ANALYSE, TEST]))
    field = data.draw(st.sampled_from(["info", "info", "layout"]))

    def alter(replies):
        if replies[0].metadata.message_type == kind:
            config = replies[0].content["config"]
            config[field] = json.dumps(replaced(json.loads(config[field]), data))
        return replies

    with suppress(InputError, RunError):  # nothing turns another error into these here
        assert run_on_grid(TappedGrid(alter=alter), **TINY, connect_timeout=0)[0].result[
            "validation"
        ]
