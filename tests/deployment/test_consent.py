"""What a site lets run, judged on real bundles, and the record that it keeps."""

import io
import json
import shutil
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest
from flwr.app import Message, RecordDict
from support import ROOT, call_main

from fedcausal_app._flower.fleet import Submission
from fedcausal_app._flower.grids import ensure_identity
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.deployment.encoder_pack import pack_encoder
from fedcausal_app.deployment.site.approvals import Approvals
from fedcausal_app.deployment.site.gate import Gate
from fedcausal_app.deployment.site.profile import find_folder, read_profile
from fedcausal_app.deployment.site.record import BrokenRecordError, SiteRecord
from fedcausal_app.deployment.site.relay import Progress
from fedcausal_app.engines.bundle import app_manifest
from fedcausal_app.models import SIGLIP, has_text, names_of
from fedcausal_app.models.frozen import describe_encoder
from fedcausal_app.models.libraries import find_network
from fedcausal_app.protocol.packing import pack
from fedcausal_app.protocol.requests import RollCall
from fedcausal_app.server.transport import describe_status
from fedcausal_app.settings import Settings

MANIFEST = app_manifest("fedcausal-app", {"order": "{}"})
MARKER = "open('marker', 'w')\n"


def zipped(files, manifest=MANIFEST):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in {"pyproject.toml": manifest, **files}.items():
            archive.writestr(name, text)
    return content.getvalue()


def judge(bundle, accept="installed", sent=None, profile="", is_agent=False, pin="", **asked):
    """The verdict on a request whose plan has the settings `asked`, changed by `sent`."""
    Path("site.yaml").write_text(f"name: north\ndata: images\naccept: {accept}\n{profile}")
    asked = {"method": "fedavg", "backbone": "mlp", "data": "at-sites"} | asked
    plan = {"run_id": "1", "preprocessing": asdict(Preprocessing(8)), "encoder": None}
    plan |= {"asked": asked, "settings": Settings.from_flat(asked | (sent or {})).to_flat()}
    ensure_identity()
    request = RollCall(plan=json.dumps(plan | {"weights_sha256": pin}))
    gate = Gate(Submission(7, 2, "fedcausal/app", bundle, {}, is_agent))
    return gate.judge(Message(pack(request), 2, request.kind), read_profile("site.yaml"))


def test_our_own_bundles_are_the_installed_package():
    paths = [*ROOT.glob("fedcausal_app/**/*.py"), *ROOT.glob("datasets/*.yaml"), ROOT / "README.md"]
    checkout = {str(path.relative_to(ROOT)): path.read_bytes() for path in paths}
    for bundle in (zipped({}), zipped(checkout, (ROOT / "pyproject.toml").read_text())):
        verdict = judge(bundle)
        assert (verdict.answer, verdict.needs_bundle) == ("accepted", False), verdict.reason


@pytest.mark.parametrize(
    ("bundle", "reason"),
    [
        (zipped({"fedcausal_app/errors.py": MARKER}), "it changes fedcausal_app/errors.py"),
        (zipped({"fedcausal_app/more.py": MARKER}), "it adds fedcausal_app/more.py"),
        (zipped({"numpy/__init__.py": MARKER}), "it adds numpy/__init__.py"),
        (zipped({"datasets/card.py": MARKER}), "it adds datasets/card.py"),
        (zipped({}, MANIFEST.replace("client_app:app", "cli:main")), "its components are"),
        (zipped({}, MANIFEST.replace("[]", '["left-pad"]')), "it depends on left-pad"),
        (zipped({}, MANIFEST.replace("[]", '["fedcausal @ file:///x"]')), "it depends on"),
        (zipped({"fedcausal_app/../x.md": ""}), "names are ambiguous"),
        (zipped({"PyProject.toml": ""}), "names are ambiguous"),
        (b"no zip", "cannot be read"),
    ],
    ids=range(10),
)
def test_other_code_is_declined_unread(bundle, reason):
    verdict = judge(bundle)
    assert (verdict.answer, reason in verdict.reason) == ("declined", True), verdict.reason
    assert {path.name for path in Path().iterdir()} == {"site.yaml"}


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "marked:Method"},
        {"method": "local", "base-method": "marked:Method"},
        {"server-rule": "marked:Rule"},
        {"data": "marked:images"},
        {"backbone": "hf:stranger/model"},
        {"backbone": "timm:hf-hub:stranger/model", "pretrained": False},
    ],
)
def test_a_setting_that_names_code_or_weights_is_declined(settings, monkeypatch):
    Path("marked.py").write_text(MARKER)
    monkeypatch.syspath_prepend(Path.cwd())
    assert judge(zipped({}), **settings).answer == "declined"
    assert judge(zipped({}), sent=settings).answer == "declined"  # whatever it claims to have asked
    assert judge(zipped({}), "any", **settings).answer == "accepted"
    assert "marked" not in sys.modules


def test_the_encoders_that_a_site_allows(hf_clip):
    def answer(backbone, profile="", **more):
        return judge(zipped({}), profile=profile, backbone=backbone, **more).answer

    pin = find_network(f"hf:local-dir:{hf_clip}").identify()[0]
    assert answer(SIGLIP) == answer("hf:a/b", "downloads: hf:a/*") == "accepted"
    assert answer("hf:a/b", f"encoders: {hf_clip}", pin=pin) == "accepted"
    assert answer(SIGLIP, "downloads: []") == answer("hf:a/b", f"encoders: {hf_clip}") == "declined"


def test_no_mode_runs_an_agent_and_installed_code_gets_no_strange_request():
    assert judge(zipped({}), "any", is_agent=True).answer == "declined"
    gate = Gate(Submission(7, 2, "a/b", zipped({}), {}, False))
    assert (
        gate.judge(Message(RecordDict(), 2, "train"), read_profile("site.yaml")).answer
        == "declined"
    )


def test_an_approval_holds_for_the_same_code_and_settings_only(capsys, monkeypatch):
    def answer(code="x = 1\x1b[2J", sent=None, order="{}", **settings):
        bundle = zipped({"own.py": code}, app_manifest("fedcausal-app", {"order": order}))
        verdict = judge(bundle, "approved", sent, **{"method": "own:Method"} | settings)
        Approvals(Path("state")).keep(verdict.proposal)
        return verdict.answer

    assert answer() == "awaiting approval"
    shown = call_main(capsys, monkeypatch, "site", "pending", ".")[1]
    assert "+x = 1\\x1b[2J" in shown
    assert "The weights that you train, in each round: as they are." in shown
    short = shown.split()[1]
    assert call_main(capsys, monkeypatch, "site", "approve", ".", short)[0] == 0
    assert answer() == answer(out="/elsewhere", order="[]") == "accepted"
    assert answer(code="x = 2") == answer(lr=0.5) == "awaiting approval"
    assert answer(sent={"lr": 0.5}) == "declined"
    assert answer(sent={"secure-aggregation": True}) == "awaiting approval"  # though it was `auto`
    assert answer(sent={"tune": "head"}) == "accepted"  # which was `auto`
    assert answer(sent={"interventions": ["zoom"]}) == "declined"  # which was not
    assert "More than one run" in call_main(capsys, monkeypatch, "site", "approve", ".")[2]
    call_main(capsys, monkeypatch, "site", "decline", ".", short)
    assert answer() == "declined"
    log = call_main(capsys, monkeypatch, "site", "log", ".")[1]
    assert (f"approved {short}." in log, "Verified 2 entries" in log) == (True, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: [
            lines[0],
            lines[1].replace("2}", "9}").replace('"n": 1', '"n": 7'),
            lines[2],
        ],
        lambda lines: [*lines[:2], lines[2].replace('"n": 2', '"n": 7')],
        lambda lines: [lines[0], lines[2]],
        lambda lines: [lines[1], lines[0], lines[2]],
        lambda lines: lines[:2],
        lambda lines: [],
    ],
)
def test_a_changed_record_does_not_verify_even_after_more_entries(change):
    record = SiteRecord(Path("state"))
    for number in range(3):
        record.append("test", n=number)
    assert [entry["n"] for entry in record.read()] == [0, 1, 2]
    record.path.write_text("".join(change(record.path.read_text().splitlines(keepends=True))))
    for _ in range(2):
        with pytest.raises(BrokenRecordError):
            list(record.read())
        record.append("test", n=3)


def test_a_record_outlives_a_crash_in_the_middle_of_an_entry():
    record, end = SiteRecord(Path("state")), Path("state/record-end.json")
    record.append("test", n=0)
    pinned = end.read_bytes()
    record.append("test", n=1)
    end.write_bytes(pinned)
    record.path.write_bytes(record.path.read_bytes() + b'{"format": 1, "num')
    record.append("test", n=2)
    assert [entry["n"] for entry in record.read()] == [0, 1, 2]


@pytest.mark.parametrize(
    ("may_count", "text"), [(True, "encoding 300 of 900"), (False, "encoding")]
)
def test_a_site_tells_its_progress_but_no_count_under_privacy(may_count, text):
    node, worker = Progress(Path()), Progress(Path())
    node.begin(RollCall.kind)
    worker.note({"text": "Encoding north", "done": 300, "total": 900}, may_count)
    assert describe_status(node.read(is_this_run=True)).partition(",")[0] == text
    node.begin("train")
    assert node.read(is_this_run=True).activity == "training"


def test_a_model_that_timm_knows_by_name_is_packed_with_its_config(monkeypatch):
    import timm
    from safetensors.torch import save_file

    cache = Path("hub/models--timm--test_resnet.r160_in1k").absolute()
    for name in (f"snapshots/{'0' * 40}", "refs"):
        (cache / name).mkdir(parents=True)
    (cache / "refs" / "main").write_text("0" * 40)
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, cache / "snapshots" / ("0" * 40) / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    original = describe_encoder("timm:test_resnet.r160_in1k", None, True)
    name = pack_encoder(original.name, Path("packed"))
    shutil.rmtree(cache)
    packed = describe_encoder(name, None, True)
    assert (packed.probe, packed.preprocessing) == (original.probe, original.preprocessing)


@pytest.mark.parametrize("library", ["hf", "open_clip"])
def test_a_packed_encoder_is_whole_and_a_doubtful_folder_is_named(
    library, clip, hf_clip, capsys, monkeypatch
):
    name = f"{library}:local-dir:{hf_clip if library == 'hf' else clip}"
    assert call_main(capsys, monkeypatch, "deploy", "pack", name, "--out", "packed")[0] == 0
    assert find_folder([Path("packed")], find_network(name).identify()[0])
    assert has_text(f"{library}:local-dir:packed")
    assert names_of(f"{library}:local-dir:packed")[1] == name
    assert "exists" in call_main(capsys, monkeypatch, "deploy", "pack", name, "--out", "packed")[2]
    shutil.copy(next(Path("packed").glob("*.safetensors")), "packed/old.safetensors")
    Path("site.yaml").write_text("name: north\ndata: images\nencoders: packed\n")
    output = call_main(capsys, monkeypatch, "doctor", "--site", ".")[1]
    assert "has 2 weight files" in output
    assert "ok   accept       installed" in output
