"""Whether an image's site gives its class away, so that a model could learn the site instead."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcausal_app.common.names import some_of

_CONFOUNDED = 0.25  # of the way from guessing to always being right
_MOST_OF_A_CLASS = 0.5


def find_confounding(counts: Mapping[str, Mapping[str, int]]) -> dict[str, Any] | None:
    """How well the site alone predicts the class, or `None` if it does not to speak of.

    `counts` are each site's images by class. `homes` names the site that has most of a class.
    """
    sites = [site for site, own in counts.items() if any(own.values())]
    classes = sorted({name for site in sites for name, count in counts[site].items() if count})
    if len(sites) < 2 or len(classes) < 2:
        return None
    table = np.array([[counts[site].get(name, 0) for name in classes] for site in sites])
    shares = table / table.sum(axis=0)
    chance, accuracy = 1 / len(classes), float(shares.max(axis=1).sum() / len(classes))
    if accuracy - chance < _CONFOUNDED * (1 - chance):
        return None
    from scipy.stats import chi2_contingency  # slow to import

    if chi2_contingency(table).pvalue > 0.01:  # small sites differ by chance
        return None
    homes = {
        name: sites[column.argmax()]
        for name, column in zip(classes, shares.T, strict=True)
        if column.max() > _MOST_OF_A_CLASS
    }
    return {"balanced_accuracy": accuracy, "chance": chance, "homes": homes}


def describe_confounding(found: Mapping[str, Any]) -> str:
    """What `find_confounding` found, in sentences."""
    text = (
        "Site and class are confounded: the site alone predicts the class with "
        f"{found['balanced_accuracy']:.0%} balanced accuracy; chance is {found['chance']:.0%}."
    )
    if homes := [f"{name} at {site}" for name, site in found["homes"].items()]:
        text += f" One site has most of a class: {some_of(homes, 4)}."
    return f"{text} A model may learn the site, and validate better than it does at a new one."
