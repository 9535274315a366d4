"""The CPU time of one round under secure aggregation, by the number of sites.

python benchmarks/secure_scaling.py 10 20 100
"""

import sys
import tempfile
from statistics import median

import fedcausal_app
from fedcausal_app.stored.run_folder import read_rounds

PAIRS = "engine=inline profile=cpu method=fedavg backbone=mlp image-size=8 rounds=3 local-steps=1"
PAIRS += " report=false test-p=0 threads=1 secure-aggregation=true"


def main() -> None:
    first = 0.0
    for count in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as out:
            run = fedcausal_app.run(set=PAIRS.split(), clients=count, out=out, progress=False)
            seconds = median(record["seconds"] for record in read_rounds(run.folder))
        first = first or seconds
        print(f"{count} sites: {seconds:.2f} s a round, {seconds / first:.1f} times the first")


if __name__ == "__main__":
    main()
