"""What secure aggregation costs a round, and how far it moves the weights.

python benchmarks/secure_cost.py data=pacs target=sketch method=fedavg ...
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import fedcausal_app
from fedcausal_app.stored.arrays import read_arrays
from fedcausal_app.stored.run_folder import read_rounds


def main() -> None:
    weights = []
    with tempfile.TemporaryDirectory() as scratch:
        for is_secure in (False, True):
            out = Path(scratch, str(is_secure))
            pairs = ["engine=inline", "profile=cpu", "rounds=1", "report=false", *sys.argv[1:]]
            fedcausal_app.run(set=pairs, secure_aggregation=is_secure, out=out, progress=False)
            records = [record for record in read_rounds(out) if record["round"]]
            seconds = median(record["seconds"] for record in records)
            up, down = (records[-1]["bytes"][way] / 1e6 for way in ("up", "down"))
            print(f"secure={is_secure}: {seconds:.2f} s, {up:.2f} MB up, {down:.2f} MB down")
            weights.append(read_arrays(out / "model" / "model.safetensors"))
    plain, secure = weights
    print(f"Largest difference: {max(np.abs(plain[n] - secure[n]).max() for n in plain):.1e}")


if __name__ == "__main__":
    main()
