"""One typed schema for YAML files, `--set`, `--run-config` and Python. It knows no method."""

import pkgutil
from typing import Any

from fedcausal_app.settings.layers import new_run_folder
from fedcausal_app.settings.schema import Options, Settings

__all__ = ["Options", "Settings", "new_run_folder"]


def __getattr__(name: str) -> Any:
    if name == "resolve":  # programs written for release 0.1 import it from here
        return pkgutil.resolve_name("fedcausal_app.planning.presets:resolve")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
