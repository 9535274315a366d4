"""What `inspect` tells its user to do: a verdict, and the findings in order of their harm."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from fedcausal_app.common.names import counted, some_of
from fedcausal_app.datasets.checks.classes import describe_confounding

_SHARED = "{count:,} of the {total:,} images of {images_of} also appear in {also_in}."


class Finding(NamedTuple):
    """One thing that is wrong with the data. `cases` lists it all, each with its files."""

    level: Literal["blocks", "harms", "minor"]
    what: str
    cost: str = ""
    fix: str = ""  # unless `what` has it
    cases: Sequence[tuple[str, Sequence[str]]] = ()

    def as_json(self) -> dict[str, Any]:
        """As `inspect --json` gives it."""
        cases = [{"text": text, "files": list(files)} for text, files in self.cases]
        return self._asdict() | {"cases": cases}


def verdict(findings: Sequence[Finding]) -> dict[str, Any]:
    """Whether a run could start on the data, and that in a sentence."""
    if blocks := sum(finding.level == "blocks" for finding in findings):
        text = f"Not ready: {counted(blocks, 'fault blocks', 'faults block')} a run."
    elif harms := sum(finding.level == "harms" for finding in findings):
        text = f"Ready, but {counted(harms, 'finding')} may harm the model or its scores."
    else:
        text = "Ready. Nothing serious was found." if findings else "Ready. All is well."
    return {"ready": not blocks, "text": text}


def list_findings(
    summary: dict[str, Any], refusals: Sequence[str], warnings: Sequence[str]
) -> Iterator[Finding]:
    """The findings in an inspection's `summary`, the most harmful first.

    Args:
        refusals: The messages with which a run would stop.
        warnings: Those that reading the data gave. Each has its own remedy.
    """
    duplicates = summary["duplicates"]
    for text in refusals:
        yield Finding("blocks", text, "A run stops with this message.")
    if conflicts := duplicates["conflicts"]:
        yield Finding(
            "harms",
            f"{counted(len(conflicts), 'picture has', 'pictures have')} several labels.",
            "At least one label of each is wrong, and the model learns or is scored on it.",
            "Keep the copy with the right label, and remove the others.",
            [
                (", ".join(f"{c}: {f}" for c, f in each.items()), [*each.values()])
                for each in conflicts
            ],
        )
    if summary["confounding"]:
        fix = "Add images of the rare classes at each site. balance=cells reduces it."
        yield Finding("harms", describe_confounding(summary["confounding"]), "", fix)
    for text in warnings:
        yield Finding(
            "harms", text, "The model may learn from other images or labels than you mean."
        )
    if groups := summary["shared_groups"]:
        yield Finding(
            "harms",
            f"{counted(len(groups), 'patient is', 'patients are')} at several sites or splits.",
            "A test leaves out those that a source has, and so has fewer images.",
            "Keep each at one place. If equal ids are different patients, put the site in each id.",
            [(f"{g['group'] or 'One'} at {' and '.join(g['at'])}", g["files"]) for g in groups],
        )
    if shared := duplicates["shared"]:
        yield Finding(
            "harms",
            "Several sites or splits have copies of the same pictures.",
            "A test leaves out those that a source has, and so has fewer images.",
            "Keep each picture at one place.",
            [(_SHARED.format_map(overlap), ()) for overlap in shared],
        )
    if skipped := summary["skipped"]:
        yield Finding(
            "harms",
            f"{counted(len(skipped), 'file is', 'files are')} skipped.",
            "Such an image neither trains nor tests.",
            "Repair, label or remove each.",
            [(f"{file['path']} ({file['reason']})", ()) for file in skipped],
        )
    if unlisted := [name for name, why in summary["ignored"].items() if why.startswith("not in ")]:
        yield Finding(
            "minor",
            f"{counted(len(unlisted), 'image has', 'images have')} no row in the label file.",
            "Such an image neither trains nor tests.",
            "If they should, add their rows.",
            [(name, ()) for name in unlisted],
        )
    if missing := summary["missing"]:
        yield Finding(
            "minor",
            f"{counted(len(missing), 'site or split lacks', 'sites or splits lack')} some classes.",
            "It teaches nothing about those, and a test there cannot show them.",
            "Add such images. If it has them under another word, set labels.WORD=CLASS.",
            [(f"{name} lacks {some_of(absent, 50)}.", ()) for name, absent in missing.items()],
        )
    if sets := duplicates["sets"]:
        yield Finding(
            "minor",
            f"{counted(len(sets), 'picture has', 'pictures have')} copies.",
            "Copies stay on one side of a split, but each counts in training.",
            "duplicates=drop keeps one of each.",
            [
                (
                    f"{'Copies' if s['exact'] else 'Near copies'}: {', '.join(s['files'])}",
                    s["files"],
                )
                for s in sets
            ],
        )
