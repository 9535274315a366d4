import re
import subprocess
import sys
import tomllib
import zipfile

from support import ROOT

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
