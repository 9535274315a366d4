"""A real SuperLink behind nginx and three sites, with TLS and authentication on."""

import http.client
import json
import re
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
from deployed import Deployment, wait_for
from other_user import needs_root, refused
from support import BIN, CLASSES, FOLDER_RUN, call_main, example, final_hash

import fedcausal_app
from fedcausal_app._flower.environment import flower_environment, free_port
from fedcausal_app.deployment import provision
from fedcausal_app.deployment.connection import find_connection
from fedcausal_app.deployment.control import controlling
from fedcausal_app.deployment.doctor import examine
from fedcausal_app.engines.bundle import app_manifest

pytestmark = pytest.mark.ray
SITES = {"blue", "grey", "yellow"}
ACCEPT = {"blue": "any", "grey": "approved", "yellow": "installed"}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, domains):
    root = tmp_path_factory.mktemp("deployment")
    deployed = Deployment(root / "it's a federation", sorted(SITES), CLASSES)
    try:
        deployed.start("server")
        for name in SITES:
            shutil.copytree(domains / name, deployed.folder / "sites" / name / "images")
            deployed.configure(name, role="evaluate" if name == "blue" else "train")
            deployed.configure(name, accept=ACCEPT[name])
            deployed.start(name)
        wait_for(lambda: deployed.online() == SITES)
        yield deployed
    finally:
        deployed.close()


def submit(deployment, **settings):
    """Start `fedcausal run`, as the operator would."""
    settings = FOLDER_RUN | {"rounds": 1, "engine": deployment.folder, "out": "out"} | settings
    pairs = [f"--set={k}={v}" for k, v in settings.items() if k not in ("progress", "target")]
    return subprocess.Popen([BIN / "fedcausal", "run", *pairs], stdout=subprocess.PIPE, text=True)


def test_a_users_method_runs_only_where_it_is_let_in_and_as_simulation_would(
    deployment, domains, succeed
):
    code = example("extending.md").replace("fedavg import FedAvg", "feduni import FedUni as FedAvg")
    code = code.replace("    options_type = SmoothOptions\n", "")
    marker = f"import sys; open({str(Path('imported').absolute())!r}, 'a').write(str(sys.argv))\n"
    Path("own_method.py").write_text(code + marker)
    grey, yellow = (deployment.folder / "sites" / name for name in ("grey", "yellow"))
    run = submit(deployment, method="own_method:Smooth")

    expected = {"blue": "idle", "grey": "awaiting approval", "yellow": "declined"}
    wait_for(lambda: fedcausal_app.status(deployment.folder)["sites"] == expected)
    assert "grey    awaiting approval" in succeed("status", "--engine", deployment.folder)
    shown = succeed("site", "pending", grey)
    assert all(text in shown for text in ("lr: 0.01", "it adds own_method.py", "+class Smooth"))
    assert "/grey/" not in Path("imported").read_text()
    assert not list(grey.rglob("own_method.py"))
    assert "The weights that you train, in each round: only inside a secure sum." in shown
    succeed("site", "approve", grey)
    # It is now the only source, so no sum hides it, and its owner is asked again.
    alone = "The weights that you train, in each round: as they are."
    wait_for(lambda: alone in succeed("site", "pending", grey))
    succeed("site", "approve", grey)

    output = run.communicate()[0]
    assert (run.returncode, "Site 'yellow' declines" in output) == (0, True), output
    assert "/yellow/" not in Path("imported").read_text()
    assert not list(yellow.rglob("own_method.py"))
    settings = FOLDER_RUN | {"method": "own_method:Smooth", "rounds": 1, "domains": "blue,grey"}
    simulated = fedcausal_app.run(**settings, data=domains)
    assert final_hash("out") == final_hash(simulated)
    assert fedcausal_app.resume("out", progress=False).result["tests"] == simulated.result["tests"]
    assert list((grey / "state").rglob("round-000001.safetensors"))

    (model,) = json.loads(succeed("site", "models", grey, "--json"))
    assert model["scores"]["accuracy"] == simulated.result["validation"]["accuracy"]
    assert Path(model["report"]).is_file()
    assert Path(model["path"], "own_method.py").is_file()
    assert "Sent the weights that it trained" in deployment.log("grey")
    entries = json.loads(succeed("site", "log", grey, "--json"))
    decisions = dict.fromkeys(one["decision"] for one in entries if "decision" in one)
    assert list(decisions) == ["awaiting approval", "approved", "accepted"]
    decided = [one for one in entries if "settings" in one][-1]
    assert (decided["method"], decided["settings"]["lr"]) == ("own_method:Smooth", 0.01)
    (trained,) = (one for one in entries if one.get("kind") == "train")
    assert trained["arrays"]["weights/head.bias"] == ["float32", [3]]
    assert "Verified" in succeed("site", "log", yellow)
    assert "is completed" in succeed("status", "--engine", deployment.folder)


def test_a_finished_model_is_scored_at_the_sites_and_recorded(deployment, trained, succeed):
    arguments = "evaluate", trained.folder, "--engine", deployment.folder
    found = json.loads(succeed(*arguments, "--json"))
    assert found["sites"].keys() == SITES
    assert found["sites"]["blue"]["accuracy"] == trained.result["tests"]["blue"]["accuracy"]
    entries = json.loads(succeed("site", "log", deployment.folder / "sites/yellow", "--json"))
    asked = [one for one in entries if "settings" in one][-1]
    assert asked["settings"]["evaluates"] == trained.result["selected_weights_sha256"]
    assert [one["arrays"] for one in entries if one.get("kind") == "evaluate.model"] == [{}]


CHANGED_PACKAGE = """
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

Path("marker").touch()
client, server = ClientApp(), ServerApp()
client.train()(lambda message, context: Message(RecordDict(), reply_to=message))

@server.main()
def main(grid, context):
    messages = [Message(RecordDict(), node, "train") for node in grid.get_node_ids()]
    replies = grid.send_and_receive(messages)
    print(sorted(one.error.reason[:20] if one.has_error() else "ran" for one in replies))
"""


def test_a_changed_package_with_other_components_runs_only_under_any(deployment):
    Path("app/fedcausal_app").mkdir(parents=True)
    Path("app/fedcausal_app/__init__.py").write_text(CHANGED_PACKAGE)
    manifest = app_manifest("changed", {}).replace("[]", '["left-pad"]')
    manifest = re.sub(r"\.(server|client)_app:app", r":\1", manifest)
    Path("app/pyproject.toml").write_text(manifest)
    with controlling(find_connection(str(deployment.folder))) as control:
        log = "\n".join(control.log_lines(control.start(Path("app"))))
    assert str(["Site 'grey' awaits i", "Site 'yellow' declin", "ran"]) in log
    sites = deployment.folder / "sites"
    assert [path.relative_to(sites).parts[0] for path in sites.rglob("marker")] == ["blue"]


def test_the_installed_package_counts_under_masks(deployment, succeed):
    flags = "--engine", deployment.folder, "--json"
    assert json.loads(succeed("inspect", *flags))["domains"] == {
        "blue": dict.fromkeys(CLASSES, 20),
        "all sources": dict.fromkeys(CLASSES, 32),
    }
    assert "Sent its class counts, under masks" in deployment.log("yellow")
    assert not (deployment.folder / "sites/yellow/state/flwr").exists()


def test_an_unregistered_key_is_refused(deployment):
    provision.make_key(Path("stranger"))
    arguments = ["--superlink", f"127.0.0.1:{deployment.port}", "--port", str(free_port())]
    arguments += ["--root-certificates", deployment.folder / "sites/blue/ca.crt"]
    command = [BIN / "flower-supernode", *arguments, "--auth-supernode-private-key", "stranger"]
    with open("log", "w") as log:
        status = subprocess.call(command, env=flower_environment(), stderr=log, timeout=120)
    assert (status, "Failed to activate SuperNode" in Path("log").read_text()) == (1, True)
    assert deployment.online() == SITES


def test_doctor_passes_a_good_site_and_refuses_a_wrong_certificate(deployment, capsys, monkeypatch):
    bundle = deployment.folder / "sites" / "grey"
    arguments = "doctor", "--site", bundle, "--engine", deployment.folder
    status, output, _ = call_main(capsys, monkeypatch, *arguments)
    assert (status, "blue, grey, yellow connected" in output) == (0, True), output

    provision.initialise(Path("other"), ["grey"], host="127.0.0.1", port=deployment.port)
    Path("other/sites/grey/site.key").chmod(0o644)
    found = examine("other/sites/grey", None, None, None)
    failed = {finding.topic: finding.text for finding in found if not finding.is_ok}
    assert failed.keys() == {"data", "key", "server"}
    assert "CERTIFICATE_VERIFY_FAILED" in failed["server"]


def post(port, path, deployment):
    trust = ssl.create_default_context(cafile=deployment.folder / "server" / "ca.crt")
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=trust, timeout=30)
    connection.request("POST", path, b"", {"content-type": "application/protobuf"})
    return connection.getresponse().status


def test_only_the_fleet_routes_pass_the_proxy(deployment):
    control = "control/list-nodes"
    assert post(deployment.control_port, f"/v1/{control}", deployment) == 200
    assert post(deployment.port, "/v1/fleet/pull-messages", deployment) == 401  # Flower's own
    tricks = [
        "",
        "fleet/../",
        "fleet/%2e%2e/",
        "fleet/..%2f",
        "fleet/%252e%252e/",
        "/",
        "fleet/x%0a/../../",
    ]
    for path in [*(f"/v1/{trick}{control}" for trick in tricks), "/v1/runtime/acquire-task", "/"]:
        assert post(deployment.port, path, deployment) == 403, path
    assert post(deployment.port, f"/v1/{control}/../../fleet/pull-messages", deployment) == 401


@needs_root
def test_its_superlink_gives_other_users_only_the_sites_routes(deployment):
    assert refused(65534, deployment.control_port, True) == [True, True, True, True, False]
    assert refused(0, deployment.control_port, True) == [False] * 5


def test_a_revoked_site_is_shut_out_at_once(deployment):
    provision.revoke_site(deployment.folder, "yellow")
    wait_for(lambda: deployment.online() == SITES - {"yellow"}, 30)
    wait_for(lambda: "Revoked yellow" in deployment.log("server"), 30)
    assert deployment.wait("yellow") == 2
    assert "The server has revoked site 'yellow'" in deployment.log("yellow")
