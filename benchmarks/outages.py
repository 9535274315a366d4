"""Take a deployed run through a killed site, a cut link and a killed server.

    sudo python benchmarks/outages.py DATA OUT method=feduni target=sketch ...

DATA is a <domain>/<class>/<image> folder, and each domain becomes a site in a network namespace.
At the end, a simulation with the same absences must give the same weights.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from deployed import FEDCAUSAL, Separated, one_site_a_domain, wait_for
from flwr.app import Message

from fedcausal_app.engines.inline import InlineGrid
from fedcausal_app.experiment.folder import Run
from fedcausal_app.experiment.lifecycle import run_experiment
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.stored.files import read_json
from fedcausal_app.stored.run_folder import read_rounds

PATIENCE = 1200
COMMON = ["profile=cpu", "lr-schedule=constant", "secure-aggregation=false"]


def latest(run: Path) -> dict[str, Any]:
    path = run / "checkpoint" / "state.json"
    record: dict[str, Any] = read_json(path)["unscored"] if path.exists() else {}
    return record or {"round": 0, "sites": {}, "absent": {}}


def suffer(deployment: Separated, run: Path, pairs: list[str]) -> None:
    def step(text: str) -> None:
        print(
            f"{time.monotonic() - started:5.0f} s, round {latest(run)['round']}: {text}", flush=True
        )

    def until_absent(site: str) -> None:
        wait_for(lambda: site in latest(run)["absent"], PATIENCE)
        step(f"{site} is absent ({latest(run)['absent'][site]})")

    def until_back(site: str) -> None:
        wait_for(lambda: site in latest(run)["sites"], PATIENCE)
        step(f"{site} trains again")

    started, on_server = time.monotonic(), [*deployment.on("server"), *FEDCAUSAL]
    settings = [f"--set={pair}" for pair in (*pairs, "rounds=999", "round-timeout=180")]
    command = ["run", *settings, "--engine", str(deployment.folder), "--out", str(run)]
    with run.with_suffix(".log").open("w") as log:
        first = subprocess.Popen([*on_server, *command], stdout=log, stderr=log)
        wait_for(lambda: latest(run)["round"], PATIENCE)
        one, other, *_ = latest(run)["sites"]
        deployment.kill(one)
        step(f"killed {one}")
        until_absent(one)
        deployment.start(one)
        until_back(one)
        deployment.link(other, "down")
        step(f"cut the link of {other}")
        until_absent(other)
        deployment.link(other, "up")
        until_back(other)
        deployment.kill("server")
        step(f"killed the server; `fedcausal run` ended with status {first.wait()}")
        deployment.start("server")
        wait_for(lambda: deployment.log("server").count("Sites can connect") == 2)
        command = ["resume", str(run), "--rounds", str(latest(run)["round"] + 2)]
        subprocess.run([*on_server, *command], stdout=log, stderr=log, check=True)
        step("resumed to the end")


class Replay(InlineGrid):
    """A simulation in which the sites miss the rounds that they missed in the deployment."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        super().__init__()
        self._absent = {record["round"]: record["absent"] for record in records}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        def arrives(message: Message) -> bool:
            number = json.loads(str(message.content["config"]["info"])).get("round")
            return message.metadata.group_id not in self._absent.get(number, ())

        return super().push_messages(filter(arrives, messages))


def main() -> None:
    data, out, pairs = Path(sys.argv[1]), Path(sys.argv[2]).absolute(), [*COMMON, *sys.argv[3:]]
    with closing(one_site_a_domain(out / "deployment", data)) as deployment:
        wait_for(lambda: "Sites can connect" in deployment.log("server"))
        suffer(deployment, out / "run", pairs)
    records, result = read_rounds(out / "run"), Run(out / "run").result
    own = {"data": data, "rounds": result["rounds"], "engine": "inline", "out": out / "replay"}
    run_experiment(resolve({"set": pairs, **own}), Replay(records), lambda event: None)
    replayed = Run(out / "replay").result
    is_same = all(result[key] == replayed[key] for key in ("final_weights_sha256", "tests"))
    print(f"{len(records)} rounds recorded; weights and tests equal the simulation's: {is_same}")
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
