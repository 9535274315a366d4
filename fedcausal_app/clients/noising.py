"""Under differential privacy, all that a source sends is bounded and noised here, or dropped."""

from collections.abc import Collection

import numpy as np

from fedcausal_app.arrays import Arrays, join, select
from fedcausal_app.privacy.noise import bounded, noised, sensitivity
from fedcausal_app.settings.schema import Privacy
from fedcausal_app.wire import Parcel


def protect(dp: Privacy, request: Parcel, reply: Parcel, learnt: Collection[str]) -> Parcel:
    """`learnt` names the model's trainable weights. All others go back as they came."""
    released, base, info = reply.arrays, Arrays(), {}
    if "train" in reply.info:
        # A shared prompt goes up under the name with which it came down.
        groups = {"weights": "weights", "extras": "broadcast"}
        base = join({up: select(request.arrays, down) for up, down in groups.items()})
        moved = {f"weights/{name}" for name in learnt if dp.unit == "site"}
        released = {n: a for n, a in released.items() if n in moved or n.startswith("extras/")}
        info = {"train": {}, "saved": reply.info["saved"]}

    change = {
        name: array.astype(np.float64) - base.get(name, 0) for name, array in released.items()
    }
    if dp.unit == "site":
        change = bounded(change, dp.clip)
    change = noised(change, request.info["noise"] * sensitivity(dp))
    arrays = {
        name: np.asarray(base.get(name, 0) + change[name], np.result_type(array, np.float32))
        if name in change
        else base[name]
        for name, array in reply.arrays.items()
    }
    return Parcel(info | {"noised": list(change)}, arrays)
