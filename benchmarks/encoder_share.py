"""Print the share of a run's time, report included, that is outside the encoder's own passes.

    python benchmarks/encoder_share.py SITES_FOLDER TARGET [KEY=VALUE]...

The run is inline with the `cpu` preset, and begins with empty caches. The clock is the process's,
so it counts the imports too.
"""

import os
import sys
import tempfile
import time
from functools import wraps
from typing import Any

import torch

import fedcausal_app
from fedcausal_app.models import backbones

SECONDS: list[float] = []


def add_timer(owner: object, name: str) -> None:
    function = getattr(owner, name)

    @wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.process_time()
        result = function(*args, **kwargs)
        SECONDS.append(time.process_time() - started)
        return result

    setattr(owner, name, timed)


def main(data: str, target: str, *pairs: str) -> None:
    add_timer(backbones, "read_taps")  # every forward pass of an encoder
    add_timer(torch.Tensor, "backward")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDCAUSAL_CACHE"] = f"{scratch}/cache"
        settings: dict[str, Any] = {"preset": "cpu", "engine": "inline", "out": f"{scratch}/run"}
        fedcausal_app.run(data=data, target=target, set=list(pairs), **settings)
    whole = time.process_time()
    print(f"{whole:.0f} CPU s, of which {1 - sum(SECONDS) / whole:.0%} are not the encoder's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
