"""What the benchmarks with a shortcut share. p is how often the shortcut agrees with the label."""

import numpy as np

from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

_FOR_DOMAINS = ["target", "domains", "clients_per_domain", "dirichlet", "classes_per_client"]
_FOR_DOMAINS += ["test_share", "images_per_domain"]


def refuse_domain_settings(settings: DataSettings) -> None:
    """Refuse the settings that apply only to data with domains, such as `target`."""
    if key := next((key for key in _FOR_DOMAINS if getattr(settings, key)), None):
        raise InputError(
            f"{settings.data!r} has no domains to hold out or divide: it has its own protocol, "
            f"and is tested at each 'test-p'. Leave {key.replace('_', '-')!r} unset."
        )


def draw_source_p(settings: DataSettings, rng: np.random.Generator) -> float:
    """Draw one source's p uniformly from the range `source-p`."""
    return rng.uniform(min(settings.source_p), max(settings.source_p))


def name_of_test(p: float) -> str:
    """The name of the test split at this p, such as `p=0.1`."""
    return f"p={float(p)}"
