"""Time a deployed FedAvg round beside the stock app's, with the same model, images and steps.

sudo python benchmarks/deployed_round.py PACS_FOLDER OUT
"""

import subprocess
import sys
from contextlib import closing
from pathlib import Path
from statistics import median

from deployed import FEDCAUSAL, Separated, classes_in, wait_for

from fedcausal_app._flower.environment import flower_environment
from fedcausal_app.stored.run_folder import read_rounds

SITES = ("art_painting", "cartoon", "photo")
SETTINGS = "method=fedavg backbone=torchvision:resnet18 pretrained=false image-size=96 profile=cpu"
BUDGET = "rounds=4 local-steps=2 batch-size=32 augment=none secure-aggregation=false"


def main() -> None:
    data, out = (Path(path).absolute() for path in sys.argv[1:3])
    with closing(Separated(out / "deployment", SITES, classes_in(data))) as deployment:
        deployment.start("server")
        for site in SITES:
            deployment.configure(site, data=data / site)
            deployment.start(site)
        wait_for(lambda: "Sites can connect" in deployment.log("server"))
        on_server, folder = deployment.on("server"), deployment.folder
        command = ["run", "--engine", str(folder), "--out", str(out / "run")]
        command += [f"--set={pair}" for pair in f"{SETTINGS} {BUDGET}".split()]
        subprocess.run([*on_server, *FEDCAUSAL, *command], check=True, stdout=subprocess.DEVNULL)
        for site in SITES:
            deployment.replace_with_flowers_node(site)
        wait_for(lambda: all("SuperNode ID" in deployment.log(site) for site in SITES))
        command = ["flwr", "run", str(Path(__file__).with_name("stock_app")), "--stream"]
        environment = flower_environment() | {"FLWR_HOME": str(folder / "server" / "flwr")}
        log = subprocess.check_output([*on_server, *command], env=environment, text=True)

    # Our first round has nothing to validate yet.
    ours = median(record["seconds"] for record in read_rounds(out / "run")[1:])
    stock = median(map(float, log.split("Seconds:")[1].splitlines()[0].split()))
    print(f"A round takes {ours:.1f} s, and the stock app's {stock:.1f} s: {ours / stock:.2f}")


if __name__ == "__main__":
    main()
