"""Each run's folder in a comparison. It is named by all that decides the run's result."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcausal_app.common.names import name_key
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.planning.defaults import with_defaults
from fedcausal_app.planning.planner import encoder_is_open
from fedcausal_app.settings import Settings
from fedcausal_app.stored import migrations
from fedcausal_app.stored.files import json_sha256, read_json
from fedcausal_app.stored.yaml_files import read_versioned_yaml

_NO_EFFECT = ("out", "engine", "preset", "report", "report-images", "tensorboard", "mlflow")
_HARDWARE = ("device", "precision", "threads", "deterministic", "profile")


def identity(settings: Settings) -> dict[str, Any]:
    """The settings that can change a run's result, without those that have their defaults.

    A later release's new settings therefore leave it as it is.
    """
    method = registry.create(settings)
    values = settings.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    for owner in (method, method.server_rule):
        values[f"{owner.name}."] = owner.options.model_dump(mode="json", exclude_defaults=True)
    if dp := method.settings.dp:
        values["dp."] = dp.model_dump(mode="json")
    if encoder_is_open(settings):
        values["backbone"] = "auto"
    values["target"] = sorted(map(name_key, settings.target))
    return {k: v for k, v in sorted(values.items()) if v != {} and k not in _NO_EFFECT}


def protocol(settings: Settings) -> str:
    """A hash that is the same for runs that differ only in seed and hardware."""
    ignored = ("seed", *_HARDWARE)
    return json_sha256({k: v for k, v in identity(settings).items() if k not in ignored})


class RunFolders:
    """Places the runs of the comparison in `out`, and finds those stored under other names."""

    def __init__(self, out: Path) -> None:
        self._runs = out / "runs"
        # By a run's name today: the `folder` that holds it, and the `defaults` that it had.
        self.adopted: dict[str, dict[str, Any]] = {}
        with suppress(InputError):  # absent or damaged. It is written again from the runs
            self.adopted = read_json(out / "comparison.json").get("adopted", {})

    def place(self, settings: Settings, stem: str, fingerprint: str | None) -> Settings:
        """The settings with the run's folder as `out`.

        Args:
            settings: The run's.
            stem: The readable start of the folder's name.
            fingerprint: That of the data's listing.
        """
        name = f"{stem}-{json_sha256([identity(settings), fingerprint])[:10]}"
        if name not in self.adopted and not (self._runs / name).exists():
            for folder in sorted(self._runs.glob(f"{stem}-*")):
                with suppress(InputError):  # it is not this run
                    self._adopt(name, settings, folder, fingerprint)
        if stored := self.adopted.get(name):
            name = Path(stored["folder"]).name
            settings = with_defaults(stored["defaults"] | settings.given())
        return settings.model_copy(update={"out": str(self._runs / name)})

    def _adopt(self, name: str, settings: Settings, folder: Path, fingerprint: str | None) -> None:
        config, version = read_versioned_yaml(folder / "config.yaml", migrations.SETTINGS_FORMAT)
        if version < migrations.SETTINGS_FORMAT:
            defaults = migrations.defaults_since_changed(config, settings.is_tuned)
            today = identity(with_defaults(defaults | settings.given()))
            origin = read_json(folder / "checkpoint" / "run.json", migrations.ORIGIN_FORMAT)
            key = json_sha256([migrations.run_identity(today, config, origin), fingerprint])[:10]
            if folder.name.endswith(key):
                self.adopted[name] = {"folder": folder.name, "defaults": defaults}
