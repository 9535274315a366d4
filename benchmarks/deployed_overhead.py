"""Time five rounds of the default method on three tiny sites, inline and deployed securely.

    python benchmarks/deployed_overhead.py SITES_FOLDER [KEY=VALUE]...

Each of the folder's first three sites gives four images of a class. Both runs begin with empty
feature caches and a new process. The server and the sites are running before the clock starts.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from deployed import FEDCAUSAL, Deployment, classes_in, wait_for

IMAGES = 4
SETTINGS = "--preset=cpu", "--rounds=5", "--set=threads=1"  # the sites share this machine


def main(data: str, *pairs: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        sites, images = sorted(Path(data).glob("*/"))[:3], Path(scratch, "images")
        for folder in (one for site in sites for one in site.glob("*/")):
            (copy := images / folder.relative_to(data)).mkdir(parents=True)
            for file in sorted(folder.iterdir())[:IMAGES]:
                shutil.copy(file, copy)

        def seconds(name: str, *flags: object) -> float:
            command = [*FEDCAUSAL, "run", *SETTINGS, f"--out={scratch}/{name}", *map(str, flags)]
            started = time.perf_counter()
            subprocess.run([*command, *(f"--set={pair}" for pair in pairs)], check=True)
            return time.perf_counter() - started

        os.environ["FEDCAUSAL_CACHE"] = f"{scratch}/inline cache"
        inline = seconds("inline", "--engine=inline", "--data", images)
        os.environ["FEDCAUSAL_CACHE"] = f"{scratch}/deployed cache"
        names = [site.name for site in sites]
        federation = Deployment(Path(scratch, "federation"), names, classes_in(images))
        with closing(federation) as deployment:
            deployment.start("server")
            for name in names:
                deployment.configure(name, data=images / name)
                deployment.start(name)
            wait_for(lambda: deployment.online() == set(names))
            deployed = seconds("deployed", "--engine", deployment.folder)
    print(f"Inline: {inline:.0f} s. Deployed: {deployed:.0f} s, or {deployed - inline:.0f} s more.")


if __name__ == "__main__":
    main(*sys.argv[1:])
