"""One typed schema for YAML files, `--set`, `--run-config` and Python."""

from fedcausal_app.settings.resolve import new_run_folder, resolve
from fedcausal_app.settings.schema import Options, Settings

__all__ = ["Options", "Settings", "new_run_folder", "resolve"]
