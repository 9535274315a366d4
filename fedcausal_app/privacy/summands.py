"""A site's reply as numbers to be summed, and the mean reply that their sums give back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcausal_app.arrays import Arrays, join, select

# Each is sent with a 1 where the site has it, and as zeros where it does not.
_SCORES = ("accuracy", "balanced_accuracy", "macro_f1", "loss", "count")
_SCORES_OF_SOME = ("worst_accuracy", "minority_accuracy", "auc")


def summands(
    info: Mapping[str, Any], arrays: Arrays, before: Arrays, share: float, examples: int
) -> tuple[Arrays, Arrays]:
    """What goes in the fine format, and what in the wide one. `share` is the site's weight."""
    wide = {"share": np.array(share), "examples": np.array(examples), "sites": np.array(1)}
    if scores := info.get("validation"):
        for name in _SCORES + _SCORES_OF_SOME:
            wide[f"validation/{name}"] = np.array([scores.get(name, 0), name in scores], np.float64)
    if "train" not in info:
        return {}, wide | join({"answer": arrays})
    wide |= {f"train/{name}": np.array(value) for name, value in info["train"].items()}
    changes = {
        name: share * (array.astype(np.float64) - before.get(name, 0))
        for name, array in arrays.items()
    }
    return changes, wide


def mean_reply(
    fine: Arrays, wide: Arrays, sites: int, before: Arrays, dtypes: Mapping[str, str]
) -> tuple[dict[str, Any], Arrays]:
    """Undoes `summands`, for their sums over this many sites."""
    if wide["sites"] != sites:
        raise ValueError("its masks do not cancel")
    scores = select(wide, "validation").items()
    info = {
        "examples": max(round(float(wide["examples"]) / sites), 1),
        "train": {name: float(value) / sites for name, value in select(wide, "train").items()},
        "validation": {name: round(float(value / n), 12) for name, (value, n) in scores if n},
    }
    arrays = {name: np.asarray(value / sites) for name, value in select(wide, "answer").items()}
    for name, change in fine.items():
        mean = before.get(name, 0) + change / wide["share"]
        is_whole = np.dtype(dtypes[name]).kind != "f"
        if name.endswith("running_var"):  # a variance of zero may round to just below
            mean = np.where(mean > -1e-6, np.abs(mean), mean)
        arrays[name] = np.asarray(np.rint(mean) if is_whole else mean, dtypes[name])
    return info, arrays
