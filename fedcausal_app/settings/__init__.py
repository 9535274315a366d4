"""One typed schema for YAML files, `--set`, `--run-config` and Python. It knows no method."""

from fedcausal_app.settings.layers import new_run_folder
from fedcausal_app.settings.options import Options
from fedcausal_app.settings.schema import Settings

__all__ = ["Options", "Settings", "new_run_folder"]
