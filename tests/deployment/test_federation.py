"""A real SuperLink behind nginx and three SuperNodes, with TLS and authentication on."""

import http.client
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
from deployed import Deployment, wait_for
from support import BIN, FOLDER_RUN, call_main, command, example, final_hash

import fedcausal_app
from fedcausal_app.deployment import provision
from fedcausal_app.deployment.doctor import examine
from fedcausal_app.environment import flower_environment, free_port

pytestmark = pytest.mark.ray
SITES = {"blue", "grey", "yellow"}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, domains):
    root = tmp_path_factory.mktemp("deployment")
    deployed = Deployment(root / "it's a federation", sorted(SITES))
    try:
        deployed.start("server")
        for name in SITES:
            shutil.copytree(domains / name, deployed.folder / "sites" / name / "images")
            deployed.configure(name, role="evaluate" if name == "blue" else "train")
            deployed.start(name)
        wait_for(lambda: deployed.online() == SITES)
        yield deployed
    finally:
        deployed.close()


def test_it_gives_the_weights_that_simulation_gives_with_a_users_method(deployment, domains):
    code = example("extending.md").replace("fedavg import FedAvg", "feduni import FedUni as FedAvg")
    Path("own_method.py").write_text(code.replace("    options_type = SmoothOptions\n", ""))
    settings = FOLDER_RUN | {"method": "own_method:Smooth", "rounds": 1}
    pairs = [f"--set={key}={value}" for key, value in settings.items() if key != "progress"]
    pairs.remove("--set=target=blue")
    done = command("run", *pairs, "--engine", deployment.folder, "--out", "out")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith(f"Saved in {Path('out').absolute()}\n")
    simulated = fedcausal_app.run(**settings, data=domains)
    assert final_hash("out") == final_hash(simulated)
    assert fedcausal_app.resume("out", progress=False).result["tests"] == simulated.result["tests"]
    assert list((deployment.folder / "sites" / "grey" / "state").rglob("round-000001.safetensors"))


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


def test_a_revoked_site_is_shut_out_at_once(deployment):
    provision.revoke_site(deployment.folder, "yellow")
    wait_for(lambda: deployment.online() == SITES - {"yellow"}, 30)
    wait_for(lambda: "Revoked yellow" in deployment.log("server"), 30)
