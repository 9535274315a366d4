import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import distribution, metadata
from itertools import chain
from pathlib import Path

from flwr.cli.app_cmd.publish import _collect_file_paths, _validate_files
from flwr.supercore.fab_format_version import normalize_and_validate_fab_format
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT
from wheels import requirements_of

import fedcausal_app

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_wheel_works_alone_and_installs_one_package(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    installed = {path.name for path in (tmp_path / "site").iterdir()}
    assert installed == {"fedcausal_app", f"fedcausal-{fedcausal_app.__version__}.dist-info"}
    code = "from fedcausal_app.settings import files; print(files.shipped('card')['cmnist'])"
    found = subprocess.check_output([sys.executable, "-c", code], cwd="site", text=True)
    assert found.startswith(str(tmp_path))


def test_flower_has_no_dependency_to_download():
    project = PROJECT["project"]
    extras = [name for names in project["optional-dependencies"].values() for name in names]
    names = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"] + extras}
    assert names == set(PROJECT["tool"]["uv"]["exclude-dependencies"])


def test_the_lock_file_meets_every_requirement():
    locked = dict(re.findall(r"^([\w.-]+)==(.*)", (ROOT / "python-3.11.lock").read_text(), re.M))
    locked = {canonicalize_name(name): version for name, version in locked.items()}
    project = PROJECT["project"]
    for line in chain(project["dependencies"], *project["optional-dependencies"].values()):
        assert locked[canonicalize_name(Requirement(line).name)] in Requirement(line).specifier


def test_the_default_install_holds_no_gpl_code():
    licences = {}
    for name in requirements_of("fedcausal", "pillow-heif"):  # which only the tests may use
        about = metadata(name)
        short = [about.get("License-Expression", ""), about.get("License", "")[:60]]
        bundled = distribution(name).read_text("licenses/LICENSES_bundled.txt") or ""
        short += re.findall(r"binary wheels: (\w+)", bundled)
        licences[name] = " ".join([*short, *about.get_all("Classifier", [])])
    assert len(licences) > 60
    assert {name for name, text in licences.items() if re.search(r"(?<!L)GPL", text)} == {
        "pillow-heif"
    }
    assert "pillow-heif" not in requirements_of("fedcausal")


def test_flower_hub_would_take_the_app():
    assert normalize_and_validate_fab_format(PROJECT).fab_format_version == 1
    app = shutil.copytree(ROOT, Path("app").absolute(), ignore=shutil.ignore_patterns(".*", "runs"))
    files = _collect_file_paths(app)
    assert app / "fedcausal_app" / "server_app.py" in files
    _validate_files(files)
