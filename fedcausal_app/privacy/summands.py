"""A site's reply as numbers to be summed, and the mean reply that their sums give back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedcausal_app.common.arrays import Arrays, join, select
from fedcausal_app.protocol.replies import Reply

_UPDATE = ("weights", "extras")  # these fields get a weighted mean, and all others a plain one
# Sites differ in which scores they have. Each is sent with a 1 if it is there, and else as zeros.
_SCORES_OF_SOME = ("worst_accuracy", "minority_accuracy", "auc")


def summands(
    reply: Reply, fields: Sequence[str], before: Arrays, share: float
) -> tuple[Arrays, Arrays]:
    """What the `fields` put in the fine format, and what in the wide one.

    `before` are the weights that the site was sent, and `share` is its weight in their mean.
    """
    base, fine = join({"weights": before}), Arrays()
    wide = {"share": np.array(share), "sites": np.array(1)}
    for field in fields:
        value = getattr(reply, field)
        if field in _UPDATE:
            for name, array in join({field: value}).items():
                fine[name] = share * (array.astype(np.float64) - base.get(name, 0))
        elif field == "validation" and value:
            for name in dict.fromkeys([*_SCORES_OF_SOME, *value]):
                score = value.get(name)
                wide[f"{field}/{name}"] = np.array([score or 0, score is not None], np.float64)
        elif isinstance(value, Mapping):
            wide |= {f"{field}/{name}": np.asarray(one) for name, one in value.items()}
        elif value is not None:
            wide[field] = np.array(value)
    return fine, wide


def mean_fields(
    reply: type[Reply], fine: Arrays, wide: Arrays, before: Arrays, dtypes: Mapping[str, str]
) -> dict[str, Any]:
    """Undo `summands`, given their sums over the sites: each summed field's mean."""
    base, sites, means = join({"weights": before}), float(wide["sites"]), Arrays()
    for name, change in fine.items():
        mean = base.get(name, 0) + change / wide["share"]
        is_whole = np.dtype(dtypes[name]).kind != "f"
        if name.endswith("running_var"):  # a variance of zero may round to just below
            mean = np.where(mean > -1e-6, np.abs(mean), mean)
        means[name] = np.asarray(np.rint(mean) if is_whole else mean, dtypes[name])

    found: dict[str, Any] = {}
    for field in reply.model_fields:
        parts = select(wide, field).items()
        if field in _UPDATE:
            found[field] = select(means, field)
        elif field in reply.array_fields():
            found[field] = {name: np.asarray(value / sites) for name, value in parts}
        elif field == "validation":
            found[field] = {name: round(float(value / n), 12) for name, (value, n) in parts if n}
        elif parts:
            found[field] = {name: float(value) / sites for name, value in parts}
        elif field in wide:
            found[field] = float(wide[field]) / sites
    return found
