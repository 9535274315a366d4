"""What a run's folder holds, whether the run has finished, failed or is going on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.headline import leading_metric_of
from fedcausal_app.evaluation.metrics import Metrics, unseen_tests
from fedcausal_app.run_folder import read_config, read_result, read_rounds
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import AT_SITES
from fedcausal_app.storage import read_json


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    settings: Settings
    records: list[dict[str, Any]]
    result: dict[str, Any]  # empty until it has finished
    analysis: dict[str, Any]
    sites: dict[str, Any]
    error: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        if (config := read_config(folder)) is None:
            raise InputError(
                f"There is no run in {folder}. Give a run's or a comparison's folder, "
                "or a model's with --images."
            )
        settings, result = (
            Settings.from_flat(config),
            read_result(folder) if (folder / "result.json").exists() else {},
        )
        if result and result["rounds"] != settings.rounds:  # it is being extended
            result = {}
        error = folder / "error.txt"
        return cls(
            folder,
            settings,
            read_rounds(folder) if (folder / "rounds.jsonl").exists() else [],
            result,
            _with_totals(optional("analysis.json"), result) if result else {},
            (result or optional("checkpoint/run.json")).get("sites", {}),
            error.read_text(errors="replace").partition("\n")[0] if error.exists() else "",
        )

    @property
    def tests(self) -> dict[str, Metrics]:
        return dict(self.result.get("tests", {}))

    @property
    def metric(self) -> str:
        """The key of the score that its report leads with."""
        return leading_metric_of([self.result] if self.result else [])

    @property
    def unseen(self) -> list[str]:
        """The tests whose images are unlike the sources'."""
        return unseen_tests(self.result, self.settings.source_p) if self.result else []

    @property
    def data_name(self) -> str:
        return (
            "the sites' own images"
            if self.settings.data == AT_SITES
            else Path(self.settings.data).name
        )


def _with_totals(analysis: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """In release 0.1, only the result counts all of a test's images and errors."""
    for name, group in analysis.get("tests", {}).items():
        count, accuracy = (result["tests"][name][key] for key in ("count", "accuracy"))
        group.setdefault("scored", [count, round(count * (1 - accuracy))])
    return analysis
