"""Kill runs at random moments, resume each, and compare it with an unbroken run.

    python benchmarks/kills.py 50 OUT engine=inline method=feduni,scaffold ...

The kills take the methods in turn.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from deployed import FEDCAUSAL, wait_for

from fedcausal_app.experiment.folder import Run

COMPARED = ("final_weights_sha256", "selected_weights_sha256", "validation", "tests")


def start(*arguments: object) -> subprocess.Popen[bytes]:
    command = [*FEDCAUSAL, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)


def has_begun(folder: Path) -> bool:
    return any(folder.glob("*.yaml"))


def main() -> None:
    kills, out, rng = int(sys.argv[1]), Path(sys.argv[2]), random.Random(0)
    settings = dict(pair.split("=", 1) for pair in sys.argv[3:])
    methods = settings.pop("method", "feduni").split(",")
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    lengths, moments, identical = {}, Counter[str](), 0
    for method in methods:
        began = time.monotonic()
        if start("run", "--method", method, *flags, "--out", out / method).wait():
            sys.exit("The unbroken run failed.")
        lengths[method] = time.monotonic() - began

    for number in range(kills):
        method, folder = methods[number % len(methods)], out / f"killed-{number}"
        while not folder.exists():
            process = start("run", "--method", method, *flags, "--out", folder)
            wait_for(partial(has_begun, folder))
            time.sleep(rng.uniform(0, lengths[method]))
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            if process.wait() == 0:  # it ended first, which is no kill
                folder.rename(out / f"whole-{time.monotonic_ns()}")
        stages = {"result.json": "after the result", "checkpoint/state.json": "during the rounds"}
        moments[next((v for k, v in stages.items() if (folder / k).exists()), "at the start")] += 1
        if start("resume", folder).wait() == 0:
            resumed, unbroken = dict(Run(folder).result), dict(Run(out / method).result)
            identical += all(resumed[key] == unbroken[key] for key in COMPARED)
    print(f"{identical} of {kills} resumed runs are identical. Killed: {dict(moments)}")
    sys.exit(identical != kills)


if __name__ == "__main__":
    main()
