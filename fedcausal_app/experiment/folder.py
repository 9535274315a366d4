"""`Run`, which `fedcausal_app.run` gives."""

from dataclasses import dataclass
from pathlib import Path

from fedcausal_app.evaluation.forecast import describe_forecast
from fedcausal_app.evaluation.tables import (
    html_sentences,
    html_table,
    results_grid,
)
from fedcausal_app.stored.result import RunResult, read_result


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever the path of its folder can."""

    folder: Path

    @property
    def result(self) -> RunResult:
        """The content of `result.json`."""
        return read_result(self.folder)

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str:
        if not (self.folder / "result.json").exists():  # a deployment writes it on its server
            return html_sentences([f"The run is in {self.folder}, and has no result here."])
        result = self.result
        title, grid = results_grid(result)
        sentences = [describe_forecast(result), *result["warnings"], f"Saved in {self.folder}"]
        return html_table(grid, title) + html_sentences(filter(None, sentences))
