import ssl
import stat
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store
from support import ROOT, call_main

from fedcausal_app import InputError
from fedcausal_app.deployment import keys
from fedcausal_app.deployment.connection import find_connection
from fedcausal_app.deployment.site.profile import read_profile

INIT = ["deploy", "init", "--host", "fl.example.org", "--out", "fed"]


@pytest.fixture
def cli(capsys, monkeypatch):
    return lambda *arguments: call_main(capsys, monkeypatch, *arguments)


@pytest.fixture
def fed(cli):
    assert cli(*INIT, "--sites", "a,007,no")[0] == 0
    return Path("fed").absolute()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_bundle_holds_only_its_own_secret(fed):
    secrets = {p.relative_to(fed).as_posix() for p, b in contents(fed).items() if b"PRIVATE" in b}
    assert secrets == {"ca/ca.key", "server/server.key"} | {
        f"sites/{name}/site.key" for name in ("a", "007", "no")
    }
    assert {stat.S_IMODE((fed / name).stat().st_mode) for name in secrets} == {0o600}
    assert not any(path.stat().st_mode & 0o077 for path in [fed, *fed.rglob("*")])
    for name in ("a", "007", "no"):
        profile = read_profile(fed / "sites" / name / "site.yaml")
        assert (profile.name, profile.server) == (name, "fl.example.org:8443")
        public = keys.read_public_key(fed / "server" / "sites" / f"{name}.pub")
        assert keys.read_private_key(profile.key).public_key() == public


def test_the_certificate_holds_for_the_host_also_when_renewed(fed, cli):
    before = (fed / "server/server.key").read_bytes()
    assert cli("deploy", "renew", fed)[0] == 0
    assert (fed / "server/server.key").read_bytes() != before
    authority, server = (
        x509.load_pem_x509_certificate((fed / name).read_bytes())
        for name in ("sites/a/ca.crt", "server/server.crt")
    )
    policy = PolicyBuilder().store(Store([authority]))
    assert policy.build_server_verifier(x509.DNSName("fl.example.org")).verify(server, [])
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
        fed / "server/server.crt", fed / "server/server.key"
    )


def test_the_connection_is_found_by_folder_and_by_name(fed, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(fed / "server" / "flwr"))
    assert find_connection("fedcausal") == find_connection(str(fed))
    assert find_connection("fedcausal").address == "127.0.0.1:8000"


def test_a_site_brings_its_own_key_and_a_revoked_key_stays_out(fed, cli):
    assert cli("deploy", "keygen", "--out", "d.key")[0] == 0
    assert "is a private key" in cli("deploy", "add", fed, "d", "--public-key", "d.key")[2]
    assert cli("deploy", "add", fed, "d", "--public-key", "d.key.pub")[0] == 0
    assert not any(b"PRIVATE" in content for content in contents(fed / "sites" / "d").values())
    assert cli("deploy", "revoke", fed, "d")[0] == 0
    assert not (fed / "server/sites/d.pub").exists()
    assert "already known" in cli("deploy", "add", fed, "e", "--public-key", "d.key.pub")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*INIT, "--sites", "x"], "is not empty"),
        ([*INIT[:-1], "new", "--sites", "x,X"], "called 'X' already"),
        ([*INIT[:-1], "new", "--sites", "../x"], "cannot name a site"),
        (["deploy", "init", "--host", "a;b", "--sites", "x", "--out", "new"], "host's name"),
        (["deploy", "init", "--host", "a:80", "--sites", "x", "--out", "new"], "no port"),
        (["deploy", "add", "fed", "A"], "called 'A' already"),
        (["deploy", "revoke", "fed", "b"], "Unknown site 'b'"),
        (["deploy", "keygen", "--out", "fed/sites/a/site.key"], "may be in use"),
        (["deploy", "server", "."], "holds no deployment"),
        (["deploy", "site", "fed/sites/a"], "Correct 'data'"),
    ],
)
def test_bad_input_changes_nothing(fed, cli, arguments, message):
    before = contents(Path.cwd())
    status, _, errors = cli(*arguments)
    assert (status, message in errors, errors.count("\n")) == (2, True, 1), errors
    assert contents(Path.cwd()) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a", "'data' is missing"),
        ("name: a\ndata: x\nrol: train", "Did you mean 'role'"),
        ("name: a\ndata: x\nrole: test", "'train' or 'evaluate'"),
        ("name: a/b\ndata: x", "cannot name a site"),
    ],
)
def test_a_bad_profile_names_its_fault(text, message):
    Path("site.yaml").write_text(text)
    with pytest.raises(InputError, match=f"site.yaml: .*{message}"):
        read_profile("site.yaml")


def test_the_example_profiles_are_valid():
    assert {read_profile(path).role for path in ROOT.glob("clients/sites/*.yaml")} == {
        "train",
        "evaluate",
    }
