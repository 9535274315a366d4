"""Download the wheels that a GPU machine without a network lacks for `make gpu`.

    python benchmarks/wheels.py INSTALLED.txt PYTHON_VERSION

INSTALLED.txt is that machine's `pip list --format freeze`. It keeps its own versions of all that it
has. The others come in the versions that are installed here, and go to `wheels/`.
"""

import re
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

UNUSED = {"ray", "uv"}  # large, and only for Flower's own processes
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in (17, 24, 26, 27, 28, 34))]


def requirements_of(*names: str, without: frozenset[str] = frozenset()) -> set[str]:
    """All that these installed packages need, but for the packages `without` and their needs."""
    seen, waiting = set(), [(name, "") for name in names]
    while waiting:
        name, extra = waiting.pop()
        if name in without or (name, extra) in seen:
            continue
        seen.add((name, extra))
        for need in map(Requirement, requires(name) or ()):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(need.name), one) for one in ("", *need.extras)]
    return {name for name, _ in seen}


if __name__ == "__main__":
    listed = re.findall(r"^[\w.-]+", Path(sys.argv[1]).read_text(), re.MULTILINE)
    present = frozenset({*map(canonicalize_name, listed), *UNUSED} - {"fedcausal"})
    lacking = requirements_of("fedcausal", "pytest-xdist", "hypothesis", without=present)
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir=wheels", "."], check=True)
    download = ["download", "--no-deps", "--only-binary=:all:", "--dest=wheels"]
    download += [f"--python-version={sys.argv[2]}", *(f"--platform={p}_x86_64" for p in PLATFORMS)]
    pinned = [f"{name}=={version(name)}" for name in sorted(lacking - {"fedcausal"})]
    subprocess.run([*pip, *download, *pinned], check=True)
