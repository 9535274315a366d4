"""Sites that reach only the server train under secure aggregation, and then each predicts.

    sudo python benchmarks/confined.py DATA OUT BACKBONE [KEY=VALUE]...

DATA is a <site>/<class>/<image> folder. Each site is a network namespace with `accept: installed`,
and no machine has the encoder but as the folder that `deploy pack` makes.
"""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from deployed import FEDCAUSAL, one_site_a_domain, wait_for


def main() -> None:
    data, out = (Path(path).absolute() for path in sys.argv[1:3])
    backbone, pairs = sys.argv[3], sys.argv[4:]
    subprocess.run([*FEDCAUSAL, "deploy", "pack", backbone, "--out", out / "encoder"], check=True)
    os.environ |= {"HF_HOME": str(out / "no hub"), "FEDCAUSAL_CACHE": str(out / "cache")}
    profile = {"encoders": out / "encoder", "downloads": [], "require": "secure-aggregation"}
    with closing(one_site_a_domain(out / "federation", data, **profile)) as deployment:

        def output(machine: str, *arguments: object) -> str:
            command = [*deployment.on(machine), *FEDCAUSAL, *map(str, arguments)]
            return subprocess.check_output(command, text=True)

        wait_for(lambda: "Sites can connect" in deployment.log("server"))
        packed = f"{backbone.partition(':')[0]}:local-dir:{out / 'encoder'}"
        run = ["run", "--engine", str(deployment.folder), "--out", str(out / "run")]
        run += ["--backbone", packed, *(f"--set={pair}" for pair in pairs)]
        subprocess.run([*deployment.on("server"), *FEDCAUSAL, *run], check=True)
        kept = json.loads((out / "run" / "result.json").read_text())["selected_weights_sha256"]
        for folder in sorted((deployment.folder / "sites").iterdir()):
            site = folder.name
            (model,) = json.loads(output(site, "site", "models", folder, "--json"))
            images = sorted((data / site).glob("*/*"))[::10]
            rows = output(site, "predict", model["path"], *images).splitlines()[1:]
            is_kept, scores = model["weights_sha256"] == kept, model["scores"]
            print(f"{site}: has the kept weights: {is_kept}; labelled {len(rows)} of {len(images)}")
            print(f"  {scores['balanced_accuracy']:.1%} on its {model['images']} images")
            print(" ", output(site, "site", "log", folder).splitlines()[-1])


if __name__ == "__main__":
    main()
